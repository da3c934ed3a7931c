//! How deep the source's reorgs went. graph-node's tables only count them, but the running pipeline
//! reads each one from the log and lists the latest in its report.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::{ChainVersion, DeploymentKey, Result};
use crate::runtime::{Pipeline, Report};

/// The report is written every two seconds.
const REPORT_WAIT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(200);

/// Whether it is certain that no reorg after `at`, up to number `through`, undid `at`'s block.
pub async fn spared(
    pipeline: &Pipeline,
    deployment: &DeploymentKey,
    at: ChainVersion,
    through: i32,
) -> Result<bool> {
    let deadline = Instant::now() + REPORT_WAIT;
    while Instant::now() < deadline && pipeline.source.primary().is_locked().await? {
        let report: Report = pipeline.last_report().await?;
        let streams = report.destinations.iter().flat_map(|sink| &sink.streams);
        let streams = streams.filter(|stream| stream.deployment == *deployment);
        let reverts =
            Vec::from_iter(streams.flat_map(|stream| stream.recent_reverts.iter().copied()));
        let target = |number: i32| {
            reverts
                .iter()
                .find(|revert| revert.0 == number)
                .map(|revert| revert.1)
        };
        let targets = Vec::from_iter((at.reorgs + 1..=through).map(target));
        if targets.iter().flatten().any(|block| *block < at.block) {
            return Ok(false);
        }
        if target(through).is_some() {
            return Ok(targets.iter().all(Option::is_some));
        }
        sleep(POLL).await;
    }
    Ok(false)
}
