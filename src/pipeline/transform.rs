//! Reads one transform of a pipeline file.

use super::format::{SqlTransform, TransformKind};
use super::plan::TransformPlan;
use crate::config::{Node, Problem};
use crate::sink::Handler;

pub fn read(name: String, node: &Node) -> Result<TransformPlan, Problem> {
    let kind = node.get("type").map_or(Ok(None), Node::decode)?;
    let (sql, primary_key, handler) = match kind {
        None | Some(TransformKind::Sql) => {
            let SqlTransform { sql, primary_key } = node.decode()?;
            (sql, primary_key.names(), None)
        }
        Some(TransformKind::Handler) => {
            let handler = Handler::read(&name, node)?;
            let sql = format!("SELECT * FROM `{}`", handler.from.replace('`', "``"));
            (sql, handler.primary_key.names(), Some(handler))
        }
    };
    node.filled("primary_key", primary_key.concat())?;
    Ok(TransformPlan {
        name,
        sql,
        primary_key,
        handler,
    })
}

/// The handlers that a stream ends with, first to last.
pub fn handlers_of(stream: &str, transforms: &[TransformPlan]) -> Vec<Handler> {
    let named = |name: &str| {
        let transform = transforms.iter().find(|transform| transform.name == name);
        transform?.handler.clone()
    };
    let chain = std::iter::successors(named(stream), |handler| named(&handler.from));
    // A cycle is reported with the SQL's faults.
    let mut handlers = Vec::from_iter(chain.take(transforms.len()));
    handlers.reverse();
    handlers
}
