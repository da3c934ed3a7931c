//! The Postgres sink among people's own tables, views, policies and poolers.
