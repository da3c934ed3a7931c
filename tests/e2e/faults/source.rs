//! graphtap's set-up in graph-node's database.
