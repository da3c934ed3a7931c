//! Judges the `primary_key` of a stream that has no operators. One that no two entities, or versions,
//! can share needs no state. With any other, a removal must bring back the row that it had replaced.

use super::chain_key::ChainKey;
use super::datum::Datum;
use super::expr::{Expr, Operation};
use super::facts::{CHAIN, GID, ID, Inputs, VID, VOLATILE, position_in};
use super::key_pattern::KeyPattern;
use super::relation::{Arm, ID_INDEX, Origin, Relation, VID_INDEX};
use crate::model::{Error, GID_COLUMN, Result, nearest, printable};
use crate::pipeline::{Plan, SubgraphRef};

#[derive(Default)]
pub struct PrimaryKey {
    /// Indexes into the output's columns; the one past them is `_gs_gid`.
    pub columns: Vec<usize>,
    pub history: bool,
    pub widens: bool,
    /// Pairs of arms that only `_gs_chain` keeps apart. An arm with itself stands for its subgraphs.
    pub by_chain: Vec<(usize, usize)>,
}

impl PrimaryKey {
    /// Only finds the columns.
    pub fn named(relation: &Relation, names: &[String]) -> Result<Self> {
        let known = || {
            relation
                .names
                .iter()
                .map(String::as_str)
                .chain([GID_COLUMN])
        };
        let mut key = Self::default();
        for name in names {
            let index = known().position(|known| known == name).ok_or_else(|| {
                Error::invalid(format!("the SQL selects no column `{}`", printable(name))).remedy(
                    format!("select it, or name another; {}", nearest(name, known())),
                )
            })?;
            if !key.columns.contains(&index) {
                key.columns.push(index);
            }
        }
        Ok(key)
    }

    /// Whether several entities of one subgraph could share it.
    pub fn is_shared(&self, relation: &Relation) -> bool {
        let mut arms = relation.arms.iter();
        arms.clone().any(|arm| self.determines(arm) & ID == 0)
            && arms.all(|arm| self.determines(arm) & VID == 0 && self.reads(arm) & VOLATILE == 0)
    }

    /// For a key that is shared. Blocks of different chains cannot say which row is the newest.
    pub fn check_chains(&self, plan: &Plan, relation: &Relation) -> Result<()> {
        for (index, arm) in relation.arms.iter().enumerate() {
            self.check_across_subgraphs(plan, arm)?;
            for other in &relation.arms[..index] {
                if subgraphs(plan, arm) != subgraphs(plan, other)
                    && self.reads(arm) & self.reads(other) & CHAIN == 0
                    && !self.pattern(arm).differs_from(&self.pattern(other))
                {
                    let cause = "the subgraphs of two selects of the UNION ALL could share it";
                    return Err(Error::invalid(cause).remedy("add `_gs_chain` to the key"));
                }
            }
        }
        Ok(())
    }

    /// For a key that is not shared.
    pub fn checked(self, plan: &Plan, relation: &Relation) -> Result<Self> {
        let (mut key, arms) = (self, &relation.arms);
        key.history = arms.iter().any(|arm| key.determines(arm) & VID != 0);
        let bare = |part: &Expr| matches!(part.op, Operation::Field(ID_INDEX | VID_INDEX, _));
        key.widens = key.columns.len() == 1 && arms.iter().all(|arm| key.parts(arm).all(bare));
        for (index, arm) in arms.iter().enumerate() {
            key.check_within(arm)?;
            if !key.widens && key.determines(arm) & GID == 0 {
                key.check_across_subgraphs(plan, arm)?;
                key.by_chain.push((index, index));
                for (earlier, other) in arms[..index].iter().enumerate() {
                    if !key.pattern(arm).differs_from(&key.pattern(other)) {
                        key.check_across_arms(plan, arm, other)?;
                        key.by_chain.push((earlier, index));
                    }
                }
            }
        }
        Ok(key)
    }

    /// Whether a row keeps its key for as long as it exists.
    pub fn is_stable(&self, arm: &Arm) -> bool {
        arm.expansions.is_empty() && self.reads(arm) & !(self.identity() | CHAIN | GID) == 0
    }

    pub fn pattern(&self, arm: &Arm) -> KeyPattern {
        let part = |part: &Expr| (part.value().as_ref().map(Datum::owned), part.facts.clone());
        KeyPattern {
            parts: self.parts(arm).map(part).collect(),
            has_gid: self.widens || self.determines(arm) & GID != 0,
            chain: ChainKey::new(self.parts(arm), &arm.filters),
        }
    }

    fn identity(&self) -> Inputs {
        if self.history { VID } else { ID }
    }

    fn parts<'a>(&self, arm: &'a Arm) -> impl Iterator<Item = &'a Expr> {
        self.columns
            .iter()
            .map(|index| arm.columns.get(*index).unwrap_or(&arm.gid))
    }

    fn reads(&self, arm: &Arm) -> Inputs {
        self.parts(arm).fold(0, |all, part| all | part.facts.reads)
    }

    fn determines(&self, arm: &Arm) -> Inputs {
        self.parts(arm)
            .fold(0, |all, part| all | part.facts.determines)
    }

    fn check_within(&self, arm: &Arm) -> Result<()> {
        if self.reads(arm) & VOLATILE != 0 {
            return Err(Error::invalid(
                "it depends on the clock or on chance, so a later change could not find the row",
            )
            .remedy("build the key from `id` and other columns of the source"));
        }
        if self.determines(arm) & self.identity() != 0 {
            return self.check_positions(arm);
        }
        Err(
            Error::invalid("it is made of `vid` in only some selects of the UNION ALL").remedy(
                "use `vid` in every select to keep all versions, or `id` to keep the latest",
            ),
        )
    }

    fn check_positions(&self, arm: &Arm) -> Result<()> {
        if (0..arm.expansions.len()).all(|level| self.determines(arm) & position_in(level) != 0) {
            return Ok(());
        }
        Err(
            Error::invalid("the rows that UNNEST makes of one entity could share it").remedy(
                "write UNNEST(array) WITH ORDINALITY AS u (item, n), and add `n` to the key; \
                 or UNNEST(ARRAY_DISTINCT(array)), and add the item",
            ),
        )
    }

    fn check_across_subgraphs(&self, plan: &Plan, arm: &Arm) -> Result<()> {
        let Origin::Source(index) = arm.origin else {
            return Ok(());
        };
        let source = &plan.sources[index];
        let one_chain = arm.filters.iter().any(|filter| filter.facts.pins_chain);
        if source.subgraphs.len() > 1 && self.reads(arm) & CHAIN == 0 && !one_chain {
            return Err(Error::invalid(format!(
                "the subgraphs of source `{}` could share it",
                printable(&source.name)
            ))
            .remedy("add `_gs_chain` or `_gs_gid` to the key"));
        }
        Ok(())
    }

    fn check_across_arms(&self, plan: &Plan, a: &Arm, b: &Arm) -> Result<()> {
        let subgraphs = |arm| subgraphs(plan, arm);
        let by_chain = self.reads(a) & self.reads(b) & CHAIN != 0
            && !subgraphs(a)
                .iter()
                .any(|subgraph| subgraphs(b).contains(subgraph));
        if by_chain {
            return Ok(());
        }
        Err(
            Error::invalid("two selects of the UNION ALL could share it").remedy(
                "add `_gs_gid` to the key, or a column that is a different constant in each select",
            ),
        )
    }
}

fn subgraphs<'a>(plan: &'a Plan, arm: &Arm) -> &'a [SubgraphRef] {
    match arm.origin {
        Origin::Source(index) => &plan.sources[index].subgraphs,
        Origin::Operator(_) => &[],
    }
}
