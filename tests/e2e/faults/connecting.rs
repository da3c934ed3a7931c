//! Ways to reach Postgres, and its errors.
