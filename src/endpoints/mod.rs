//! What `run --listen` serves: the status page, `/metrics`, `/healthz` and `/readyz`.

mod metrics;
mod page;
mod readiness;
mod reports;

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::model::{Error, Result, printable};
pub use page::Graph;
pub use readiness::{faults, live_fault, live_phase, sink_fault};
pub use reports::Reports;
use reports::now;

/// Binds at once, and then serves for as long as the process lives.
pub async fn listen(
    address: &str,
    reports: Reports,
    graphs: BTreeMap<String, Graph>,
) -> Result<()> {
    let refusal = |error: std::io::Error| {
        Error::invalid(format!("cannot listen on {}: {error}", printable(address)))
            .remedy("pass --listen a free address of this host, such as 127.0.0.1:9187")
    };
    let listener = TcpListener::bind(address).await.map_err(refusal)?;
    tracing::info!(
        "serving the status page and metrics at http://{}/",
        listener.local_addr().map_err(refusal)?
    );
    let router = Router::new()
        .route("/metrics", get(metrics))
        // A restart mends nothing that retries do not, so an outage elsewhere never fails this.
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(reports.clone())
        .merge(page::routes(reports, graphs));
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(())
}

async fn metrics(State(reports): State<Reports>) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let text = metrics::encode(&reports(), now()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR);
    text.map(|text| ([(header::CONTENT_TYPE, kind)], text))
}

async fn ready(State(reports): State<Reports>) -> (StatusCode, String) {
    let mut lines = String::new();
    for (pipeline, report) in reports() {
        for fault in faults(&report, now()) {
            let fault = readiness::without_rows(&fault);
            lines += &(printable(&format!("{pipeline}: {fault}")) + "\n");
        }
    }
    if lines.is_empty() {
        (StatusCode::OK, "ok\n".into())
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, lines)
    }
}
