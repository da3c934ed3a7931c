//! Whether a pipeline is doing its work.

use crate::engine::StreamReport;
use crate::runtime::{DestinationReport, Report};

/// Twice the longest that a worker waits by choice. Past it, a call is hanging.
const SILENT_MILLIS: i64 = 10_000;

/// How Postgres begins the details that quote a whole row, or its key.
const ROW_DETAILS: [&str; 2] = [" (Failing row contains ", " (Key ("];

/// Why the pipeline is not ready. Loading and waiting for graph-node count as work. So does
/// standing by, since a rolling update stops the old process only once the new one is ready.
pub fn faults(report: &Report, now_millis: i64) -> Vec<String> {
    match &report.error {
        Some(error) if report.stopped => return vec![format!("stopped: {error}")],
        None if report.stopped => return vec!["stopped".into()],
        Some(error) => return vec![error.clone()],
        None if report.standby => return Vec::new(),
        None => {}
    }
    let mut faults = Vec::new();
    for destination in &report.destinations {
        let state = if destination.stopped { "stopped: " } else { "" };
        faults.extend(sink_fault(destination, now_millis).map(|fault| format!("{state}{fault}")));
        faults.extend(destination.source_error.clone());
        faults.extend(
            destination
                .streams
                .iter()
                .filter_map(|stream| stream.error.clone()),
        );
    }
    faults.dedup();
    faults
}

/// What holds up a destination of a running pipeline. Starting does not count.
pub fn live_fault(destination: &DestinationReport, now_millis: i64) -> Option<String> {
    let fault = match destination.alive_unix_millis {
        0 => destination.error.clone(),
        _ => sink_fault(destination, now_millis),
    };
    fault.or(destination.source_error.clone())
}

/// The phase of a running pipeline's stream, or of a destination that has none yet.
pub fn live_phase(
    destination: &DestinationReport,
    stream: Option<&StreamReport>,
    now_millis: i64,
) -> String {
    let is_blocked = live_fault(destination, now_millis).is_some()
        || stream.is_some_and(|stream| stream.error.is_some());
    match stream {
        _ if destination.stopped => "stopped".into(),
        _ if is_blocked => "blocked".into(),
        Some(stream) if destination.alive_unix_millis > 0 => stream.phase.to_string(),
        _ => "starting".into(),
    }
}

pub fn sink_fault(destination: &DestinationReport, now_millis: i64) -> Option<String> {
    let silent = now_millis - destination.alive_unix_millis;
    let name = &destination.name;
    destination
        .error
        .clone()
        .or_else(|| match destination.alive_unix_millis {
            _ if destination.source_error.is_some() => None,
            0 => Some(format!("sink `{name}` is starting")),
            _ if silent > SILENT_MILLIS => Some(format!(
                "sink `{name}` has been waiting {} seconds for one call to it or to the source",
                silent / 1000
            )),
            _ => None,
        })
}

/// The endpoints have no login, so a row that an error quotes stays in the log.
pub fn without_rows(message: &str) -> String {
    let lines = message.lines().map(|line| {
        let details = ROW_DETAILS.iter().filter_map(|start| line.find(start));
        &line[..details.min().unwrap_or(line.len())]
    });
    Vec::from_iter(lines).join("\n")
}
