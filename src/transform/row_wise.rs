//! A stream whose every row comes from one row of one source.

use super::expr::{Expr, Operation};
use super::facts::VOLATILE;
use super::key::PrimaryKey;
use super::key_pattern::KeyPattern;
use super::relation::{Arm, BLOCK_INDEX, Origin, Relation, VID_INDEX};
use super::row_transform::RowTransform;
use crate::model::{Error, Result, Scalar, Shape, printable};

/// A source or a transform that needs no state, compiled against its sources' columns.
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
    pub(super) fn new(relation: &Relation, key: PrimaryKey, fingerprint: &str) -> Self {
        let (names, arms) = (&relation.names, &relation.arms);
        let column = |index: usize| arms.iter().map(move |arm| &arm.columns[index]);
        let copy_of = |field: usize, scalar: Scalar| {
            let copies = |expr: &Expr| matches!(expr.op, Operation::Field(read, ty) if (read, ty.scalar) == (field, scalar));
            (0..names.len()).find(|index| column(*index).all(copies))
        };
        let is_volatile =
            |index: &usize| column(*index).any(|expr| expr.facts.reads & VOLATILE != 0);
        let branch = |arm: &Arm| match arm.origin {
            Origin::Source(source) => Some(Branch {
                source,
                transform: RowTransform::new(arm, names, &key, fingerprint.into()),
                key: key.pattern(arm),
            }),
            Origin::Operator(_) => None,
        };
        Self {
            history: key.history,
            range_column: copy_of(BLOCK_INDEX, Scalar::Text),
            vid_column: copy_of(VID_INDEX, Scalar::Int8),
            volatile: (0..names.len()).filter(is_volatile).collect(),
            takes_every_field: relation.takes_every_field,
            branches: arms.iter().filter_map(branch).collect(),
            by_chain: key.by_chain,
            shape: Shape {
                columns: relation.columns(),
                key: key.columns,
                widens: key.widens,
            },
        }
    }

    /// Refuses a key that relies on `_gs_chain` to tell apart subgraphs of one network, or of two that
    /// it spells alike. `networks` has, for each branch, the network of each of its source's subgraphs.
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
            let (first, second) = (&self.branches[a].key.chain, &self.branches[b].key.chain);
            let mut pairs = of(a).flat_map(|x| of(b).map(move |y| (x, y)));
            if let Some((x, y)) = pairs.find(|(x, y)| x != y && first.confuses(x, second, y)) {
                return Err(Error::invalid(format!(
                    "the primary key does not tell the network `{}` from `{}`, so their entities could share it",
                    printable(x),
                    printable(y)
                ))
                .remedy("add `_gs_chain` as it is, or `_gs_gid`, to the key"));
            }
        }
        Ok(())
    }

    /// A branch's transform for the rows of one network. It stops at a row whose key could be that of
    /// a row of another of the `networks`.
    pub fn transform_on(
        &self,
        branch: usize,
        network: &str,
        networks: &[Vec<&str>],
    ) -> Result<RowTransform> {
        let Branch { transform, key, .. } = &self.branches[branch];
        let mut transform = transform.clone();
        let pairs = self
            .by_chain
            .iter()
            .filter(|(a, b)| [*a, *b].contains(&branch));
        for rival in pairs.map(|&(a, b)| if a == branch { b } else { a }) {
            let others = networks.get(rival).into_iter().flatten();
            for other in others.filter(|other| **other != network) {
                let theirs = &self.branches[rival].key.chain;
                if let Some(guard) = key.chain.guard(network, theirs, other)? {
                    transform.add_guard(guard);
                }
            }
        }
        Ok(transform)
    }
}

#[derive(Debug, Clone)]
pub struct Branch {
    /// An index into the plan's sources.
    pub source: usize,
    pub transform: RowTransform,
    pub key: KeyPattern,
}
