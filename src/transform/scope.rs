//! The names by which a select knows the columns of its input.

use std::ops::Range;

use sqlparser::tokenizer::Location;

use super::sql::Sql;
use super::syntax::{SyntaxNode, Term};
use crate::model::{GID_COLUMN, Result, nearest};

#[derive(Clone, Default)]
pub struct Scope {
    /// One for each column. It is empty for those that only the planner knows of.
    pub names: Vec<String>,
    /// The columns that need no qualifier, in the order that `*` gives them.
    pub visible: Vec<usize>,
    /// Later ones hide earlier ones of the same name.
    qualifiers: Vec<(String, Range<usize>)>,
    /// In a subquery, its own columns begin here, and hide the outer select's.
    inner: usize,
    /// After GROUP BY, the columns that have no one value in a group.
    pub ungrouped: Vec<usize>,
}

impl Scope {
    pub fn new(names: &[String], qualifiers: &[String]) -> Self {
        let qualify = |name: &String| (name.clone(), 0..names.len());
        Self {
            names: names.into(),
            visible: (0..names.len()).collect(),
            qualifiers: qualifiers.iter().map(qualify).collect(),
            ..Self::default()
        }
    }

    /// With the columns of what is joined to it, at `at`.
    pub fn join(&self, sql: &Sql, other: &Self, at: Location) -> Result<Self> {
        let is_taken = |name: &&String| self.qualifiers.iter().any(|(known, _)| known == *name);
        if let Some(name) = other.qualifiers.iter().map(|(name, _)| name).find(is_taken) {
            let error = sql.error(at, format!("the alias `{name}` is used twice"));
            return Err(error.remedy("give this one another, with AS"));
        }
        Ok(Self {
            inner: 0,
            ..self.around(other)
        })
    }

    /// As a subquery of this select sees it.
    pub fn around(&self, inner: &Self) -> Self {
        let (mut scope, start) = (self.clone(), self.names.len());
        let shift = |(name, range): &(String, Range<usize>)| {
            (name.clone(), range.start + start..range.end + start)
        };
        scope.names.extend_from_slice(&inner.names);
        scope
            .visible
            .extend(inner.visible.iter().map(|index| index + start));
        scope.qualifiers.extend(inner.qualifiers.iter().map(shift));
        scope.inner = start;
        scope
    }

    /// The columns that a qualifier stands for. Without one, that is all.
    pub fn columns(&self, sql: &Sql, qualifier: Option<&str>, at: Location) -> Result<Vec<usize>> {
        let Some(qualifier) = qualifier else {
            return Ok(self.visible.clone());
        };
        if let Some((_, range)) = self.qualifiers.iter().rfind(|(name, _)| name == qualifier) {
            return Ok(range.clone().collect());
        }
        let error = sql.error(at, format!("this select does not read from `{qualifier}`"));
        Err(error.remedy(nearest(qualifier, self.qualifiers.iter().map(|it| &it.0))))
    }

    /// `None` for `_gs_gid`.
    pub fn resolve(
        &self,
        sql: &Sql,
        qualifier: Option<&str>,
        name: &str,
        at: Location,
    ) -> Result<Option<usize>> {
        let columns = self.columns(sql, qualifier, at)?;
        let named = columns.iter().filter(|index| self.names[**index] == name);
        let mut found = Vec::from_iter(named.copied());
        if found.iter().any(|index| *index >= self.inner) {
            found.retain(|index| *index >= self.inner);
        }
        match found[..] {
            [index] => Ok(Some(index)),
            [] if name == GID_COLUMN => Ok(None),
            [] => {
                let known = columns.iter().map(|index| &*self.names[*index]);
                let error = sql.error(at, format!("there is no column `{name}`"));
                Err(error.remedy(nearest(name, known.chain([GID_COLUMN]))))
            }
            _ => {
                let qualifiers = self.qualifiers.iter();
                let mut owners = qualifiers.filter(|(_, range)| range.contains(&found[0]));
                let owner = owners.next().map_or("alias", |(name, _)| name);
                let error = sql.error(at, format!("both sides of a join have a column `{name}`"));
                Err(error.remedy(format!("say which, as in {owner}.{name}")))
            }
        }
    }

    /// The expression with places for names, so that two spellings of a column are equal.
    pub fn resolved(&self, sql: &Sql, node: &SyntaxNode) -> Result<SyntaxNode> {
        let mut node = node.clone();
        node.rewrite(&mut |node| {
            let Term::Column { qualifier, name } = &node.term else {
                return Ok(None);
            };
            let index = self.resolve(sql, qualifier.as_deref(), name, node.at)?;
            Ok(index.map(|index| SyntaxNode::leaf(Term::Resolved(index), node.at)))
        })
        .map(|()| node)
    }

    pub fn check_grouped(&self, sql: &Sql, index: usize, at: Location) -> Result<()> {
        if self.ungrouped.binary_search(&index).is_err() {
            return Ok(());
        }
        let name = &self.names[index];
        let error = sql.error(at, format!("`{name}` can have several values in a group"));
        Err(error.remedy("add it to GROUP BY, or put it in an aggregate such as MAX"))
    }
}
