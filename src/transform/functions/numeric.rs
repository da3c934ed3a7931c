//! Arithmetic. A result's type is wide enough for every value, so nothing wraps.

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode};

use super::call::{Call, Run};
use super::signature::Param::Number;
use super::signature::{DECIMAL, Function, INT, INT8, custom, plain, volatile};
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Outcome};
use crate::transform::decimal;
use crate::transform::expr::Expr;
use crate::transform::number::Number::Small;
use crate::transform::types::{Kind, SqlType};

pub const TABLE: &[Function] = &[
    custom("+", &[Number, Number], |call, args| {
        widening(call, args, |args| {
            binary(args, i64::checked_add, |a, b| {
                decimal::aligned(a, b, |a, b| a + b)
            })
        })
    }),
    custom("-", &[Number, Number], |call, args| {
        widening(call, args, |args| {
            binary(args, i64::checked_sub, |a, b| {
                decimal::aligned(a, b, |a, b| a - b)
            })
        })
    }),
    custom("*", &[Number, Number], |call, args| {
        widening(call, args, |args| {
            binary(args, i64::checked_mul, decimal::multiply)
        })
    }),
    custom("/", &[Number, Number], divide),
    custom("%, MOD", &[Number, Number], |call, args| {
        let ty = widest(&args).one();
        call.strict(args, ty, |args| {
            binary(args, i64::checked_rem, |a, b| {
                decimal::aligned(a, decimal::nonzero(b)?, |a, b| a % b)
            })
        })
    }),
    custom("UNARY +", &[Number], |_, mut args| Ok(args.remove(0))),
    custom("NEGATE", &[Number], |call, args| {
        widening(call, args, |args| Ok((-args.big(0)?.into_owned()).into()))
    }),
    custom("ABS", &[Number], |call, args| {
        widening(call, args, |args| Ok(args.big(0)?.abs().into()))
    }),
    plain("SIGN", &[Number], INT, |args| {
        Ok((args.number(0)?.compare(&Small(0)) as i64).into())
    }),
    custom("ROUND", &[Number, Number], |call, args| {
        round(call, args, RoundingMode::HalfUp)
    })
    .optional(1),
    custom("TRUNCATE", &[Number, Number], |call, args| {
        round(call, args, RoundingMode::Down)
    })
    .optional(1),
    custom("FLOOR", &[Number], |call, args| {
        round(call, args, RoundingMode::Floor)
    }),
    custom("CEIL, CEILING", &[Number], |call, args| {
        round(call, args, RoundingMode::Ceiling)
    }),
    plain("POWER, POW", &[Number, Number], DECIMAL, |args| {
        Ok(decimal::power(&*args.big(0)?, &*args.big(1)?)?.into())
    }),
    plain("SQRT", &[Number], DECIMAL, |args| {
        Ok(decimal::square_root(&*args.big(0)?)?.into())
    }),
    plain("EXP", &[Number], DECIMAL, |args| {
        Ok(decimal::exp(&*args.big(0)?)?.into())
    }),
    plain("LN", &[Number], DECIMAL, |args| logarithm(args, 0, None)),
    plain("LOG2", &[Number], DECIMAL, |args| {
        logarithm(args, 0, Some(&2.into()))
    }),
    plain("LOG10", &[Number], DECIMAL, |args| {
        logarithm(args, 0, Some(&10.into()))
    }),
    plain("LOG", &[Number, Number], DECIMAL, |args| {
        match args.0.len() {
            1 => logarithm(args, 0, None),
            _ => logarithm(args, 1, Some(&*args.big(0)?)),
        }
    })
    .optional(1),
    volatile("RAND", &[], DECIMAL, |_| {
        Ok(BigDecimal::new(BigInt::from(fastrand::u64(..10u64.pow(16))), 16).into())
    }),
    volatile("RAND_INTEGER", &[Number], INT8, |args| {
        match args.int(0)? {
            bound @ 1.. => Ok(fastrand::i64(0..bound).into()),
            _ => Err(Error::definite("RAND_INTEGER needs a positive bound")),
        }
    }),
];

fn widest(args: &[Expr]) -> Kind {
    args.iter()
        .map(|arg| arg.ty.kind)
        .fold(Kind::Int, Kind::max)
}

/// The type that holds any sum, product or quotient of these numbers.
fn widened(args: &[Expr]) -> SqlType {
    match widest(args) {
        Kind::Int => Kind::Int8,
        Kind::Int8 => Kind::Integer,
        kind => kind,
    }
    .one()
}

fn widening(call: &Call<'_>, args: Vec<Expr>, run: Run) -> Result<Expr> {
    let ty = widened(&args);
    call.strict(args, ty, run)
}

fn binary(
    args: Args<'_>,
    small: fn(i64, i64) -> Option<i64>,
    big: fn(&BigDecimal, &BigDecimal) -> Result<BigDecimal>,
) -> Outcome {
    let (a, b) = (args.number(0)?, args.number(1)?);
    if let (Small(a), Small(b)) = (a, b)
        && let Some(result) = small(*a, *b)
    {
        return Ok(result.into());
    }
    Ok(big(&a.big(), &b.big())?.into())
}

/// INT and BIGINT divide as integers. graph-node's BigInt is a DECIMAL to Flink, so it does not.
fn divide(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    if widest(&args) > Kind::Integer {
        return call.strict(args, DECIMAL, |args| {
            binary(args, |_, _| None, decimal::divide)
        });
    }
    widening(call, args, |args| {
        binary(args, i64::checked_div, |a, b| {
            decimal::aligned(a, decimal::nonzero(b)?, |a, b| a / b)
        })
    })
}

fn round(call: &Call<'_>, args: Vec<Expr>, mode: RoundingMode) -> Result<Expr> {
    let kind = widest(&args[..1]);
    let ty = match args.len() {
        1 => kind.min(Kind::BigInt).one(),
        _ => widened(&args[..1]),
    };
    call.strict(args, ty, move |args| {
        let (value, places) = (args.big(0)?, args.optional(1, Args::int)?.unwrap_or(0));
        let places = places.min(value.fractional_digit_count());
        Ok(decimal::round(&value, places, mode)?.into())
    })
}

fn logarithm(args: Args<'_>, index: usize, base: Option<&BigDecimal>) -> Outcome {
    Ok(decimal::logarithm(&*args.big(index)?, base)?.into())
}
