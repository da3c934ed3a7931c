//! SQL over rows, in Flink's spelling. `docs/sql.md` is its reference.
//!
//! Every select reads one stream and looks at one row, so a whole stream, through all its
//! subqueries and transforms, is a filter and a projection over the rows of each source, which
//! `unnest` may first make several of. That needs no state, and is right under any change: apply it
//! to the row before and the row after.
//!
//! `compile` drives the steps. `parse` makes a `syntax` tree without knowing columns, and `streams`
//! links the trees. `flatten`, `bind` and `functions` check them and make a `relation` of `expr`
//! values. `key` judges the key by the `facts` that `infer` finds, and `row_transform` runs it all.

mod bind;
mod compile;
mod datum;
mod decimal;
mod expr;
mod facts;
mod fingerprint;
mod flatten;
mod frame;
mod functions;
mod infer;
mod key;
mod limits;
mod number;
mod parse;
mod relation;
mod row_transform;
mod sql;
mod streams;
mod syntax;
mod types;
mod unnest;

pub use compile::{Branch, CompiledStream, Compiler, check_offline, sources_of};
pub use key::KeyPattern;
pub use row_transform::RowTransform;
