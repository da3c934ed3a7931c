//! How a function is declared: its names, its parameters, and how it is built.

use super::call::{Call, Run};
use super::cast::cast;
use crate::model::Result;
use crate::transform::expr::Expr;
use crate::transform::types::{CastTarget, Kind, SqlType};

pub const BOOLEAN: SqlType = Kind::Boolean.one();
pub const INT: SqlType = Kind::Int.one();
pub const INT8: SqlType = Kind::Int8.one();
pub const DECIMAL: SqlType = Kind::Decimal.one();
pub const TEXT: SqlType = Kind::Text.one();
pub const BYTES: SqlType = Kind::Bytes.one();

type Build = fn(&mut Call<'_>, Vec<Expr>) -> Result<Expr>;

pub struct Function {
    /// Separated by commas.
    pub names: &'static str,
    params: &'static [Param],
    required: usize,
    /// Whether the last parameter repeats.
    variadic: bool,
    make: Make,
}

enum Make {
    /// Has one type, and is NULL if any argument is.
    Plain(SqlType, Run),
    /// The same, but reads the clock or chance.
    Volatile(SqlType, Run),
    Custom(Build),
}

const fn function(names: &'static str, params: &'static [Param], make: Make) -> Function {
    Function {
        names,
        params,
        required: params.len(),
        variadic: false,
        make,
    }
}

pub const fn plain(
    names: &'static str,
    params: &'static [Param],
    ty: SqlType,
    run: Run,
) -> Function {
    function(names, params, Make::Plain(ty, run))
}

pub const fn volatile(
    names: &'static str,
    params: &'static [Param],
    ty: SqlType,
    run: Run,
) -> Function {
    function(names, params, Make::Volatile(ty, run))
}

pub const fn custom(names: &'static str, params: &'static [Param], build: Build) -> Function {
    function(names, params, Make::Custom(build))
}

impl Function {
    /// The last `count` parameters may be left out.
    pub const fn optional(self, count: usize) -> Self {
        Self {
            required: self.required - count,
            ..self
        }
    }

    pub const fn variadic(self) -> Self {
        Self {
            variadic: true,
            ..self
        }
    }

    /// Checks the arguments, and builds the expression.
    pub fn bind(&self, call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
        if args.len() < self.required || !self.variadic && args.len() > self.params.len() {
            let message = format!("{} takes {}, not {}", call.name, self.arity(), args.len());
            return Err(call.sql.error(call.at, message));
        }
        let params = self
            .params
            .iter()
            .chain(self.params.last().into_iter().cycle());
        let args = args
            .into_iter()
            .zip(params)
            .map(|(arg, param)| param.check(call, arg));
        let args = args.collect::<Result<_>>()?;
        match self.make {
            Make::Plain(ty, run) => call.strict(args, ty, run),
            Make::Volatile(ty, run) => call.volatile(args, ty, run),
            Make::Custom(build) => build(call, args),
        }
    }

    fn arity(&self) -> String {
        match (self.required, self.params.len()) {
            (least, _) if self.variadic => format!("{least} or more arguments"),
            (1, 1) => "1 argument".into(),
            (least, most) if least == most => format!("{least} arguments"),
            (least, most) => format!("{least} to {most} arguments"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Param {
    Any,
    Boolean,
    Number,
    Text,
    /// Bytes or text.
    Binary,
    /// A timestamp, a date, or text that spells one.
    Time,
    List,
}

impl Param {
    /// The argument, if it fits this parameter.
    pub fn check(self, call: &Call<'_>, arg: Expr) -> Result<Expr> {
        let SqlType { kind, list } = arg.ty;
        let (fits, wanted) = match self {
            Self::Any => return Ok(arg),
            Self::Time if arg.ty == TEXT => {
                return cast(call, arg, CastTarget::plain(Kind::Timestamp(6)), false);
            }
            Self::Boolean => (kind == Kind::Boolean, "a BOOLEAN"),
            Self::Number => (kind.is_number(), "a number"),
            Self::Text => (kind == Kind::Text, "a STRING"),
            Self::Binary => (
                matches!(kind, Kind::Text | Kind::Bytes),
                "a STRING or BYTES",
            ),
            Self::Time => (kind.is_time(), "a TIMESTAMP or a DATE"),
            Self::List => (true, "an ARRAY"),
        };
        if arg.ty.is_null() || fits && list == (self == Self::List) {
            return Ok(arg);
        }
        Err(call.mismatch(&arg, wanted))
    }
}
