//! SQL over rows, in Flink's spelling. `docs/sql.md` is its reference.
//!
//! A select that looks at one row at a time is, through all its subqueries and transforms, a filter
//! and a projection over the rows of each source, which `unnest` may first make several of. That
//! needs no state, and is right under any change: apply it to the row before and the row after.
//! Joins, aggregates and rankings are operators between such steps.
//!
//! `compile` drives the steps. `parse` makes a `syntax` tree without knowing columns, and `streams`
//! links the trees. `flatten`, `select`, `bind` and `functions` check them and make a `relation` of
//! `expr` values, with the operators that `stateful` plans. `key` judges the key by the `facts` that
//! `infer` finds. `row_transform` runs the expressions, and `dataflow` the operators.

mod bind;
mod bounds;
mod chain_key;
mod compile;
mod concatenation;
pub mod dataflow;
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
mod key_guard;
mod key_pattern;
mod limits;
mod number;
mod parse;
mod project;
mod relation;
mod row_transform;
mod row_wise;
mod rows;
mod scope;
mod select;
mod source;
mod sql;
mod stateful;
mod streams;
mod syntax;
mod types;
mod union;
mod unnest;

pub use compile::{Compiled, Compiler, check_offline, sources_of};
pub use key_pattern::KeyPattern;
pub use row_transform::RowTransform;
pub use row_wise::{Branch, CompiledStream};
pub use source::SourceColumns;
pub use stateful::StatefulStream;
