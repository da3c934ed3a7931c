//! What `status`, readiness and exit codes say when something fails.
