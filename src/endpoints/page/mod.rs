//! The status page. Its script fetches `status.json`, and puts every name and error in as text.

mod graph;
mod rates;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;

pub use self::graph::Graph;
use self::rates::Rates;
use self::view::PipelineView;
use super::reports::{Reports, now};

/// Should text ever be taken for markup, it could still neither run nor load anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'";

/// `graphs` is by pipeline.
pub fn routes(reports: Reports, graphs: BTreeMap<String, Graph>) -> Router {
    let (rates, graphs) = (Rates::follow(reports.clone()), Arc::new(graphs));
    let status = move || {
        let view = |(name, report)| PipelineView::new(name, &report, &graphs, &rates, now());
        let pipelines = Vec::from_iter(reports().into_iter().map(view));
        let status =
            serde_json::json!({"version": env!("CARGO_PKG_VERSION"), "pipelines": pipelines});
        std::future::ready(reply("application/json", status.to_string()))
    };
    let file = |kind, text: &'static str| get(move || std::future::ready(reply(kind, text)));
    Router::new()
        .route("/", file("text/html", include_str!("index.html")))
        .route("/page.css", file("text/css", include_str!("page.css")))
        .route("/page.js", file("text/javascript", include_str!("page.js")))
        .route("/status.json", get(status))
}

fn reply(kind: &'static str, body: impl IntoResponse) -> axum::response::Response {
    let headers = [
        (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
        (header::CONTENT_SECURITY_POLICY, POLICY.into()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CACHE_CONTROL, "no-store".into()),
    ];
    (headers, body).into_response()
}
