//! Resolves the names in one expression and checks its types.

use sqlparser::tokenizer::Location;

use super::datum::Datum;
use super::expr::Expr;
use super::facts::VOLATILE;
use super::functions::{self, Call, Param, number};
use super::limits::{FRACTION_DIGITS, WHOLE_DIGITS};
use super::relation::{Arm, Origin};
use super::scope::Scope;
use super::sql::Sql;
use super::syntax::{SyntaxNode, Term};
use super::types::Kind;
use crate::model::Result;

pub struct Binder<'a> {
    sql: &'a Sql,
    scope: &'a Scope,
    input: &'a Arm,
    pub slots: usize,
}

impl<'a> Binder<'a> {
    pub fn new(sql: &'a Sql, scope: &'a Scope, input: &'a Arm) -> Self {
        Self {
            sql,
            scope,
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

    pub fn argument(&mut self, of: &str, param: Param, node: &SyntaxNode) -> Result<Expr> {
        let value = self.bind(node)?;
        param.check(&self.call(of, node.at), value)
    }

    /// A value that decides which rows there are.
    fn deciding(&mut self, what: &str, param: Param, node: &SyntaxNode) -> Result<Expr> {
        let value = self.argument(what, param, node)?;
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
            Term::Column { qualifier, name } => {
                let index = self.scope.resolve(self.sql, qualifier.as_deref(), name, at)?;
                return self.column(index, at);
            }
            Term::Resolved(index) => return self.column(Some(*index), at),
            Term::Aggregate(_) => {
                let error = self.sql.error(at, "an aggregate cannot stand here");
                return Err(error.remedy("put it in the select list or in HAVING, or in a subquery"));
            }
            Term::RowNumber(_) => {
                let error = self.sql.error(at, "ROW_NUMBER cannot stand here");
                return Err(error.remedy("select it in a subquery, and filter by its name outside"));
            }
            Term::Exists(_) | Term::In(_) => {
                let error = self.sql.error(at, "a subquery cannot stand here");
                return Err(error.remedy("put it in WHERE, in HAVING or in the select list"));
            }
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

    fn call<'b>(&'b mut self, name: &'b str, at: Location) -> Call<'b> {
        Call {
            name,
            at,
            sql: self.sql,
            slots: &mut self.slots,
        }
    }

    /// `None` is `_gs_gid`.
    fn column(&self, index: Option<usize>, at: Location) -> Result<Expr> {
        let column = match (index, &self.input.origin) {
            (Some(index), _) => {
                self.scope.check_grouped(self.sql, index, at)?;
                &self.input.columns[index]
            }
            (None, Origin::Source(_)) => &self.input.gid,
            (None, Origin::Operator(_)) => {
                let error = self.sql.error(
                    at,
                    "the rows of a join or an aggregate have no `_gs_gid` to read",
                );
                return Err(error.remedy(
                    "select it under another name in a subquery; the sink gets one of its own",
                ));
            }
        };
        Ok(Expr {
            at,
            ..column.clone()
        })
    }
}
