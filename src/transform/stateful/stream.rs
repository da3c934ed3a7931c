//! A stream that needs state, with its key.

use super::keys::{Keys, Parts};
use crate::model::{Error, Result, Shape, printable};
use crate::pipeline::Plan;
use crate::transform::key::PrimaryKey;
use crate::transform::key_pattern::KeyPattern;
use crate::transform::relation::Relation;

pub struct StatefulStream {
    /// Its key is `_gs_gid` where the pipeline's may be NULL, which a sink's cannot.
    pub shape: Shape,
    pub pattern: KeyPattern,
    /// Equal for streams that give the same rows under the same key.
    pub(in crate::transform) id: String,
    pub(in crate::transform) name: String,
    pub(in crate::transform) relation: Relation,
    /// As the pipeline gives it.
    pub(in crate::transform) key: Vec<usize>,
}

impl StatefulStream {
    pub(in crate::transform) fn new(
        plan: &Plan,
        relation: Relation,
        key: &PrimaryKey,
        id: String,
        name: &str,
    ) -> Result<Self> {
        let (keys, width) = (
            Keys::of(plan, &relation, &mut Parts::default()),
            relation.width(),
        );
        let unique = Some(keys.unique_among(0..width)).filter(|columns| keys.is_key(columns));
        let own = match unique {
            Some(unique) if key.columns.contains(&width) => unique,
            _ if !key.columns.contains(&width) && keys.is_key(&key.columns) => key.columns.clone(),
            _ => {
                let names = unique
                    .iter()
                    .flatten()
                    .map(|index| &*relation.names[*index]);
                let remedy = match Vec::from_iter(names).join(", ") {
                    names if unique.is_some() => format!("make it `{}`", printable(&names)),
                    _ => "select the GROUP BY columns, or the `id` of each side of a join, and make them the key".into(),
                };
                return Err(
                    Error::invalid("several rows of the result could share it").remedy(format!(
                        "{remedy}; or keep one row for each key, with GROUP BY or ROW_NUMBER"
                    )),
                );
            }
        };
        let is_required = |index: &usize| keys.columns.get(*index).is_some_and(|it| it.1.required);
        let is_kept = key.columns.iter().all(is_required);
        let pattern = match &relation.arms[..] {
            [arm] if is_kept => key.pattern(arm),
            _ => KeyPattern::default(),
        };
        Ok(Self {
            shape: Shape {
                columns: relation.columns(),
                key: if is_kept { own.clone() } else { vec![width] },
                widens: false,
            },
            pattern: pattern.with_gid(!is_kept),
            id,
            name: printable(name),
            relation,
            key: own,
        })
    }
}
