//! One call being checked: the rules for its arguments' types, and the making of its expression.

use std::sync::Arc;

use sqlparser::tokenizer::Location;

use super::convert::literal_as;
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Datum, Outcome, mistyped};
use crate::transform::expr::{Expr, Kernel, Operation};
use crate::transform::facts::{Facts, VOLATILE};
use crate::transform::frame::Frame;
use crate::transform::infer;
use crate::transform::limits::{DEPTH, FOLDED_BYTES};
use crate::transform::sql::Sql;
use crate::transform::types::{Kind, SqlType};

pub const SECONDS_TO_TIME: &str = "turn seconds into a time with TO_TIMESTAMP_LTZ(seconds, 0)";

pub type Run = fn(Args<'_>) -> Outcome;

pub struct Call<'a> {
    pub name: &'a str,
    pub at: Location,
    pub sql: &'a Sql,
    /// How many shared values the row has so far.
    pub slots: &'a mut usize,
}

impl Call<'_> {
    /// Another call in the same place, for a function that is made of others.
    pub fn named<'b>(&'b mut self, name: &'b str) -> Call<'b> {
        Call {
            name,
            at: self.at,
            sql: self.sql,
            slots: self.slots,
        }
    }

    pub fn exactly<const N: usize>(&self, args: Vec<Expr>) -> Result<[Expr; N]> {
        args.try_into().map_err(|_| mistyped())
    }

    pub fn mismatch(&self, arg: &Expr, wanted: &str) -> Error {
        let error = self.sql.error(
            arg.at,
            format!("{} needs {wanted} here, but this is {}", self.name, arg.ty),
        );
        // A number that is cast to text is no time to these, so they would give NULL.
        let reads_time = matches!(self.name, "TO_TIMESTAMP" | "TO_DATE" | "UNIX_TIMESTAMP");
        error.remedy(match (arg.ty.kind, arg.ty.list) {
            (_, true) => "take one item with [n], or use an array function",
            (Kind::Bytes, _) => "spell bytes as text with CONCAT('0x', LOWER(HEX(bytes))), or write a constant as x'1a2b'",
            (kind, _) if kind.is_number() && (reads_time || wanted.contains("TIMESTAMP")) => SECONDS_TO_TIME,
            _ => "convert it with CAST",
        })
    }

    /// Brings values that are compared or chosen between to one type, at least `ty`. A constant
    /// text among values of another type is read as one of them.
    pub fn unify<'e>(
        &self,
        mut ty: SqlType,
        args: impl IntoIterator<Item = &'e mut Expr>,
    ) -> Result<SqlType> {
        let (texts, others): (Vec<_>, Vec<_>) = args
            .into_iter()
            .partition(|arg| matches!(arg.value(), Some(Datum::Text(_))));
        for arg in others.into_iter().chain(texts) {
            if let Some(Datum::Text(text)) = arg.value()
                && !ty.list
                && !matches!(ty.kind, Kind::Null | Kind::Text)
            {
                let (value, kind) = literal_as(&text, ty.kind)
                    .ok_or_else(|| self.mismatch(arg, &ty.to_string()))?;
                *arg = Expr::constant(&value, kind.one(), arg.at)?;
            }
            ty = ty
                .common(arg.ty)
                .ok_or_else(|| self.mismatch(arg, &ty.to_string()))?;
        }
        Ok(ty)
    }

    pub fn common(&self, args: &mut [Expr]) -> Result<SqlType> {
        self.unify(Kind::Null.one(), args)
    }

    /// An argument that must be known before any row is.
    pub fn constant_text(&self, arg: &Expr) -> Result<String> {
        match arg.value() {
            Some(Datum::Text(text)) => Ok(text.into_owned()),
            _ => Err(self.sql.needs_constant_text(arg.at, self.name)),
        }
    }

    pub fn build(&self, op: Operation, args: Vec<Expr>, ty: SqlType) -> Result<Expr> {
        let facts = infer::of_call(self.name, &args);
        self.finish(op, args, ty, facts)
    }

    /// Works the expression out now if it is constant. If that fails, it is left for the rows that
    /// reach it, which may be none.
    pub fn finish(
        &self,
        op: Operation,
        args: Vec<Expr>,
        ty: SqlType,
        facts: Facts,
    ) -> Result<Expr> {
        let depth = 1 + args.iter().map(|arg| arg.depth).max().unwrap_or(0);
        if depth > DEPTH {
            let message = format!(
                "operations nest more than {DEPTH} deep, with those of the selects that this one reads"
            );
            return Err(self.sql.error(self.at, message));
        }
        let constant = facts.reads == 0
            && args
                .iter()
                .all(|arg| matches!(arg.op, Operation::Constant(..)));
        let expr = Expr {
            op,
            args,
            ty,
            facts,
            depth,
            at: self.at,
        };
        // Constants stay in memory, so a short SQL text must not make many large ones.
        let size = |arg: &Expr| arg.value().map_or(0, |value| value.size() + 8);
        let small_parts = expr
            .args
            .iter()
            .map(size)
            .filter(|size| *size <= FOLDED_BYTES);
        if constant
            && let Ok(value) = expr.eval(&mut Frame::new(&[]))
            && value.size() <= FOLDED_BYTES + small_parts.sum::<usize>()
        {
            return Expr::constant(&value, ty, self.at);
        }
        Ok(expr)
    }

    pub fn kernel(
        &self,
        strict: bool,
        run: impl Fn(Args<'_>) -> Outcome + Send + Sync + 'static,
    ) -> Operation {
        let kernel: Kernel = Arc::new(run);
        Operation::Call {
            kernel,
            strict,
            place: self.sql.place(self.at).into(),
        }
    }

    /// NULL if any argument is.
    pub fn strict(
        &self,
        args: Vec<Expr>,
        ty: SqlType,
        run: impl Fn(Args<'_>) -> Outcome + Send + Sync + 'static,
    ) -> Result<Expr> {
        self.build(self.kernel(true, run), args, ty)
    }

    /// `run` sees NULL arguments.
    pub fn lenient(
        &self,
        args: Vec<Expr>,
        ty: SqlType,
        run: impl Fn(Args<'_>) -> Outcome + Send + Sync + 'static,
    ) -> Result<Expr> {
        self.build(self.kernel(false, run), args, ty)
    }

    pub fn volatile(&self, args: Vec<Expr>, ty: SqlType, run: Run) -> Result<Expr> {
        self.finish(self.kernel(true, run), args, ty, Facts::reading(VOLATILE))
    }
}
