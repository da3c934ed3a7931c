//! Checks a pipeline's streams, and compiles each against its sources' columns.

use super::expr::{Expr, Operation};
use super::facts::VOLATILE;
use super::fingerprint;
use super::flatten::Flattener;
use super::key::{KeyPattern, PrimaryKey};
use super::limits::{PROBLEMS, with_large_stack};
use super::relation::{Arm, BLOCK_INDEX, VID_INDEX};
use super::row_transform::RowTransform;
use super::streams::{Body, Definition, StreamGraph};
use crate::model::{Column, Error, GID_COLUMN, Result, Scalar, Shape, Type, printable};
use crate::pipeline::Plan;

/// The first problems that show without knowing any columns.
pub fn check_offline(plan: &Plan) -> Vec<Error> {
    with_large_stack(|| {
        let mut streams = StreamGraph::new(plan);
        let mut errors = Vec::new();
        for name in Vec::from_iter(streams.definitions.keys().copied()) {
            match streams.get(name) {
                Err(error) if !errors.contains(&error) => errors.push(error),
                _ => {}
            }
            if errors.len() == PROBLEMS {
                break;
            }
        }
        errors
    })
}

/// [`Compiler::sources_of`], for one stream.
pub fn sources_of(plan: &Plan, stream: &str) -> Result<Vec<usize>> {
    Compiler::new(plan).sources_of(stream)
}

/// Use one for many streams, since it parses each piece of SQL once.
pub struct Compiler<'a>(StreamGraph<'a>);

impl<'a> Compiler<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self(StreamGraph::new(plan))
    }

    /// The sources that a stream reads, through any transforms.
    pub fn sources_of(&mut self, stream: &str) -> Result<Vec<usize>> {
        with_large_stack(|| Ok(self.0.get(stream)?.sources.iter().copied().collect()))
    }

    /// The streams that a transform's SQL names; none for a source.
    pub fn reads(&mut self, stream: &str) -> Result<Vec<String>> {
        with_large_stack(|| {
            Ok(match &self.0.get(stream)?.body {
                Body::Source { .. } => Vec::new(),
                Body::Transform(query) => {
                    Vec::from_iter(query.reads().into_iter().map(|name| name.text.clone()))
                }
            })
        })
    }

    /// `inputs` gives a source's columns: `vid`, `block_range` or `block`, `id`, its fields,
    /// `_gs_chain` and `_gs_gid`.
    pub fn compile(
        &mut self,
        stream: &str,
        inputs: &dyn Fn(usize) -> Result<Vec<Column>>,
    ) -> Result<CompiledStream> {
        let relation = with_large_stack(|| Flattener::new(&mut self.0, inputs).stream(stream))?;
        let (names, arms) = (&relation.names, &relation.arms);
        let key_names = match self.0.definitions.get(stream) {
            Some(Definition::Transform(transform)) => transform.primary_key.clone(),
            _ => vec!["id".into()],
        };
        let key = PrimaryKey::of(self.0.plan, &relation, &key_names).map_err(|error| {
            let (key, stream) = (printable(&key_names.join(", ")), printable(stream));
            error.at(format!("the primary key `{key}` of transform `{stream}`"))
        })?;
        let fingerprint = fingerprint::with_key(&relation.fingerprint, &key_names);

        let typed = names.iter().zip(&arms[0].columns);
        let mut columns =
            Vec::from_iter(typed.map(|(name, expr)| Column::new(name, expr.ty.stored())));
        columns.push(Column::new(GID_COLUMN, Type::of(Scalar::Text)));
        let column = |index: usize| arms.iter().map(move |arm| &arm.columns[index]);
        let copy_of = |field: usize, scalar: Scalar| {
            let copies = |expr: &Expr| matches!(expr.op, Operation::Field(read, ty) if (read, ty.scalar) == (field, scalar));
            (0..names.len()).find(|index| column(*index).all(copies))
        };
        let is_volatile =
            |index: &usize| column(*index).any(|expr| expr.facts.reads & VOLATILE != 0);
        let branch = |arm: &Arm| Branch {
            source: arm.source,
            transform: RowTransform::new(arm, names, &key, fingerprint.clone()),
            key: key.pattern(arm),
        };
        Ok(CompiledStream {
            history: key.history,
            range_column: copy_of(BLOCK_INDEX, Scalar::Text),
            vid_column: copy_of(VID_INDEX, Scalar::Int8),
            volatile: (0..names.len()).filter(is_volatile).collect(),
            takes_every_field: relation.takes_every_field,
            branches: arms.iter().map(branch).collect(),
            by_chain: key.by_chain,
            shape: Shape {
                columns,
                key: key.columns,
                widens: key.widens,
            },
        })
    }
}

/// A source or a transform, compiled against its sources' columns.
#[derive(Debug, Clone)]
pub struct CompiledStream {
    /// The output columns, then `_gs_gid`, which the engine appends.
    pub shape: Shape,
    /// Whether the key identifies a version rather than an entity.
    pub history: bool,
    /// The output column that is the source's `block_range`, unchanged.
    pub range_column: Option<usize>,
    /// The output columns that depend on the clock or on chance, so cannot be computed again.
    pub volatile: Vec<usize>,
    /// The output column that is the source's `vid`, unchanged.
    pub vid_column: Option<usize>,
    /// Whether a field that the entity gains becomes a column, as it does through `*`.
    pub takes_every_field: bool,
    /// One, or one per arm of a `UNION ALL`.
    pub branches: Vec<Branch>,
    by_chain: Vec<(usize, usize)>,
}

impl CompiledStream {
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
    pub transform: RowTransform,
    pub key: KeyPattern,
}
