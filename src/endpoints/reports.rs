//! What every endpoint answers from.

use std::sync::Arc;

use crate::runtime::Report;

/// Gives each pipeline's name and present report.
pub type Reports = Arc<dyn Fn() -> Vec<(String, Report)> + Send + Sync>;

/// On the clock of the reports' times.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}
