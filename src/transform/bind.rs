//! Resolves the names in one expression and checks its types.

use std::ops::Range;

use sqlparser::tokenizer::Location;

use super::datum::Datum;
use super::expr::Expr;
use super::facts::VOLATILE;
use super::functions::{self, Call, Param, number};
use super::limits::{FRACTION_DIGITS, WHOLE_DIGITS};
use super::relation::Arm;
use super::sql::Sql;
use super::syntax::{SyntaxNode, Term};
use super::types::Kind;
use crate::model::{GID_COLUMN, Result, nearest};

/// A name for some of the columns that a select reads.
pub struct Qualifier {
    pub name: String,
    columns: Range<usize>,
}

impl Qualifier {
    pub fn new(name: &str, columns: Range<usize>) -> Self {
        let name = name.into();
        Self { name, columns }
    }
}

/// The columns that a select can name.
pub struct Binder<'a> {
    sql: &'a Sql,
    qualifiers: &'a [Qualifier],
    names: &'a [String],
    input: &'a Arm,
    pub slots: usize,
}

impl<'a> Binder<'a> {
    pub fn new(
        sql: &'a Sql,
        qualifiers: &'a [Qualifier],
        names: &'a [String],
        input: &'a Arm,
    ) -> Self {
        Self {
            sql,
            qualifiers,
            names,
            input,
            slots: input.slots,
        }
    }

    /// A WHERE clause or a source's filter.
    pub fn condition(&mut self, node: &SyntaxNode) -> Result<Expr> {
        self.deciding("a filter", Param::Boolean, node)
    }

    /// The argument of UNNEST.
    pub fn list(&mut self, node: &SyntaxNode) -> Result<Expr> {
        self.deciding("UNNEST", Param::List, node)
    }

    /// A value that decides which rows there are.
    fn deciding(&mut self, what: &str, param: Param, node: &SyntaxNode) -> Result<Expr> {
        let value = self.bind(node)?;
        let value = param.check(&self.call(what, node.at), value)?;
        let volatile = |expr: &&Expr| expr.facts.reads & VOLATILE != 0;
        let culprits = std::iter::successors(Some(&value).filter(volatile), |expr| {
            expr.args.iter().find(volatile)
        });
        if let Some(culprit) = culprits.last() {
            let message = format!(
                "{what} cannot depend on the clock or on chance: a later change could not tell whether the row had been delivered"
            );
            return Err(self
                .sql
                .error(culprit.at, message)
                .remedy("compare with a constant, or filter in a view in the sink"));
        }
        Ok(value.shared(&mut self.slots))
    }

    pub fn bind(&mut self, node: &SyntaxNode) -> Result<Expr> {
        let at = node.at;
        let args: Vec<Expr> = node
            .args
            .iter()
            .map(|arg| self.bind(arg))
            .collect::<Result<_>>()?;
        let (value, kind) = match &node.term {
            Term::Column { qualifier, name } => return self.column(qualifier.as_deref(), name, at),
            Term::Call(name) => return functions::bind(&mut self.call(name, at), args),
            Term::Cast { target, or_null } => {
                let call = self.call("CAST", at);
                let [arg] = call.exactly(args)?;
                return functions::cast(&call, arg, *target, *or_null);
            }
            Term::Null => (Datum::Null, Kind::Null),
            Term::Boolean(value) => ((*value).into(), Kind::Boolean),
            Term::Text(text) => (text.as_str().into(), Kind::Text),
            Term::Bytes(bytes) => (bytes.clone().into(), Kind::Bytes),
            Term::Number(text) => number(text).ok_or_else(|| {
                self.sql.error(at, format!("a number may have {WHOLE_DIGITS} digits before the point and {FRACTION_DIGITS} after it"))
            })?,
        };
        Expr::constant(&value, kind.one(), at)
    }

    /// The columns that a qualifier stands for. Without one, that is all.
    pub fn columns_of(&self, qualifier: Option<&str>, at: Location) -> Result<Range<usize>> {
        let Some(qualifier) = qualifier else {
            return Ok(0..self.names.len());
        };
        if let Some(known) = self.qualifiers.iter().find(|known| known.name == qualifier) {
            return Ok(known.columns.clone());
        }
        let error = self
            .sql
            .error(at, format!("this select does not read from `{qualifier}`"));
        Err(error.remedy(nearest(
            qualifier,
            self.qualifiers.iter().map(|known| &known.name),
        )))
    }

    fn call<'b>(&'b mut self, name: &'b str, at: Location) -> Call<'b> {
        Call {
            name,
            at,
            sql: self.sql,
            slots: &mut self.slots,
        }
    }

    fn column(&self, qualifier: Option<&str>, name: &str, at: Location) -> Result<Expr> {
        let range = self.columns_of(qualifier, at)?;
        let known = || {
            self.names[range.clone()]
                .iter()
                .map(String::as_str)
                .chain([GID_COLUMN])
        };
        let Some(index) = known().position(|known| known == name) else {
            let error = self.sql.error(at, format!("there is no column `{name}`"));
            return Err(error.remedy(nearest(name, known())));
        };
        let column = self.input.columns[range]
            .get(index)
            .unwrap_or(&self.input.gid);
        Ok(Expr {
            at,
            ..column.clone()
        })
    }
}
