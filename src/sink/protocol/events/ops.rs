//! The `ops` key: which events a sink is sent.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::model::Op;

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Ops(Option<Vec<Operation>>);

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Insert,
    Update,
    Delete,
}

impl Ops {
    pub fn check(&self, node: &Node) -> Result<(), Problem> {
        match self.0.as_deref() {
            Some([]) => node.refuse(
                "ops",
                "`ops` is empty, so nothing would be sent",
                "list some of `insert`, `update` and `delete`",
            ),
            _ => Ok(()),
        }
    }

    pub fn includes(&self, op: Op) -> bool {
        let operation = match op {
            Op::Read | Op::Create => Operation::Insert,
            Op::Update => Operation::Update,
            Op::Delete => Operation::Delete,
        };
        self.0.as_ref().is_none_or(|ops| ops.contains(&operation))
    }
}
