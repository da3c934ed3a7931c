//! SQL over rows, in Flink's spelling. `docs/sql.md` is its reference.
//!
//! Every select reads one stream and looks at one row, so a whole stream, through all its
//! subqueries and transforms, is a filter and a projection over the rows of each source. That needs
//! no state, and is right under any change: apply it to the row before and the row after.
//!
//! `parse` makes a `syntax` tree without knowing columns; `streams` links the trees; `relation`,
//! `bind` and `functions` check them and make `expr`essions; `key` judges the key by their `facts`;
//! `mapping` runs them.

mod bind;
mod datum;
mod decimal;
mod expr;
mod facts;
mod fingerprint;
mod functions;
mod key;
mod limits;
mod mapping;
mod number;
mod parse;
mod relation;
mod sql;
mod streams;
mod syntax;
mod types;

pub use mapping::Mapping;

use self::expr::Op;
use self::facts::VOLATILE;
use self::key::Key;
use self::limits::with_room;
use self::relation::{Arm, BLOCK_INDEX, Relations};
use self::streams::Streams;
use crate::model::{Column, Error, GID_COLUMN, Result, Scalar, Shape, Type, printable};
use crate::pipeline::Plan;

/// A source or a transform, compiled against its sources' columns.
#[derive(Debug, Clone)]
pub struct Stream {
    /// The output columns, then `_gs_gid`, which the engine appends.
    pub shape: Shape,
    /// Whether the key identifies a version rather than an entity.
    pub history: bool,
    /// The output column that is the source's `block_range`, unchanged.
    pub range_column: Option<usize>,
    /// The output columns that depend on the clock or on chance, so cannot be computed again.
    pub volatile: Vec<usize>,
    /// One, or one per arm of a `UNION ALL`.
    pub branches: Vec<Branch>,
    by_chain: Vec<(usize, usize)>,
}

impl Stream {
    /// Refuses a key that relies on `_gs_chain` to tell apart subgraphs of one network. `networks`
    /// has, for each branch, the network of each of its source's subgraphs.
    pub fn check_networks(&self, networks: &[Vec<&str>]) -> Result<()> {
        for &(a, b) in &self.by_chain {
            let of = |branch: usize| networks.get(branch).into_iter().flatten();
            let itself = usize::from(a == b);
            let shared = |network: &&&str| of(b).filter(|other| other == network).count() > itself;
            if let Some(network) = of(a).find(shared) {
                return Err(Error::invalid(format!(
                    "two subgraphs are on the network `{}`, so their entities could share a primary key",
                    printable(network)
                ))
                .remedy("add `_gs_gid` to the key"));
            }
        }
        Ok(())
    }
}

#[derive(Debug, Clone)]
pub struct Branch {
    /// An index into the plan's sources.
    pub source: usize,
    pub mapping: Mapping,
}

/// The sources that a stream reads, through any transforms.
pub fn sources_of(plan: &Plan, stream: &str) -> Result<Vec<usize>> {
    with_room(|| Ok(Streams::new(plan).get(stream)?.sources.clone()))
}

/// The problems that show without knowing any columns.
pub fn check_offline(plan: &Plan) -> Vec<Error> {
    with_room(|| {
        let mut streams = Streams::new(plan);
        let mut errors = Vec::new();
        for name in streams.names() {
            match streams.get(name) {
                Err(error) if !errors.contains(&error) => errors.push(error),
                _ => {}
            }
        }
        errors
    })
}

/// `inputs` gives a source's columns: `vid`, `block_range` or `block`, `id`, its fields,
/// `_gs_chain` and `_gs_gid`.
pub fn compile(
    plan: &Plan,
    stream: &str,
    inputs: &dyn Fn(usize) -> Result<Vec<Column>>,
) -> Result<Stream> {
    let relation = with_room(|| Relations::new(Streams::new(plan), inputs).stream(stream))?;
    let (names, arms) = (&relation.names, &relation.arms);
    let transform = plan
        .transforms
        .iter()
        .find(|transform| transform.name == stream);
    let key_names = transform.map_or_else(
        || vec!["id".into()],
        |transform| transform.primary_key.clone(),
    );
    let key = Key::of(plan, &relation, &key_names).map_err(|error| {
        let (key, stream) = (printable(&key_names.join(", ")), printable(stream));
        error.at(format!("the primary key `{key}` of transform `{stream}`"))
    })?;
    let fingerprint = fingerprint::with_key(&relation.fingerprint, &key_names);

    let column =
        |(index, name): (usize, &String)| Column::new(name, arms[0].columns[index].ty.stored());
    let mut columns: Vec<Column> = names.iter().enumerate().map(column).collect();
    columns.push(Column::new(GID_COLUMN, Type::of(Scalar::Text)));
    let is_range = |arm: &Arm, index: usize| matches!(arm.columns[index].op, Op::Field(BLOCK_INDEX, ty) if ty.scalar == Scalar::Text);
    let is_volatile = |arm: &Arm, index: usize| arm.columns[index].facts.reads & VOLATILE != 0;
    let branch = |arm: &Arm| Branch {
        source: arm.source,
        mapping: Mapping::new(arm, names, &key, fingerprint.clone()),
    };
    Ok(Stream {
        history: key.history,
        range_column: (0..names.len()).find(|index| arms.iter().all(|arm| is_range(arm, *index))),
        volatile: (0..names.len())
            .filter(|index| arms.iter().any(|arm| is_volatile(arm, *index)))
            .collect(),
        branches: arms.iter().map(branch).collect(),
        by_chain: key.by_chain,
        shape: Shape {
            columns,
            key: key.columns,
            widens: key.widens,
        },
    })
}
