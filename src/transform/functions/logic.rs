//! Comparisons, three-valued logic, and the ways to choose between values.

use std::cmp::Ordering;

use super::call::Call;
use super::signature::Param::{Any, Boolean};
use super::signature::{BOOLEAN, Function, custom, plain};
use crate::model::Result;
use crate::transform::datum::Datum;
use crate::transform::expr::{Expr, Operation};
use crate::transform::types::Kind;

pub const TABLE: &[Function] = &[
    custom("AND", &[Boolean], |call, args| {
        call.build(Operation::Decided(false), args, BOOLEAN)
    })
    .variadic(),
    custom("OR", &[Boolean], |call, args| {
        call.build(Operation::Decided(true), args, BOOLEAN)
    })
    .variadic(),
    plain("NOT", &[Boolean], BOOLEAN, |args| {
        Ok((!args.get(0)?.is_true()).into())
    }),
    custom("=", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_eq)
    }),
    custom("<>", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_ne)
    }),
    custom("<", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_lt)
    }),
    custom("<=", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_le)
    }),
    custom(">", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_gt)
    }),
    custom(">=", &[Any, Any], |call, args| {
        compare(call, args, Ordering::is_ge)
    }),
    custom("IS NULL", &[Any], |call, args| {
        call.lenient(args, BOOLEAN, |args| Ok(args.get(0)?.is_null().into()))
    }),
    custom("IS TRUE", &[Boolean], |call, args| {
        call.lenient(args, BOOLEAN, |args| Ok(args.get(0)?.is_true().into()))
    }),
    custom("IS FALSE", &[Boolean], |call, args| {
        call.lenient(args, BOOLEAN, |args| {
            Ok(matches!(args.get(0)?, Datum::Boolean(false)).into())
        })
    }),
    custom("IS DISTINCT FROM", &[Any, Any], |call, mut args| {
        call.common(&mut args)?;
        call.lenient(args, BOOLEAN, |args| {
            Ok(args.get(0)?.compare(args.get(1)?).is_ne().into())
        })
    }),
    custom("BETWEEN", &[Any, Any, Any], between),
    custom("IN", &[Any, Any], among).variadic(),
    custom("CASE", &[Any, Any], case).variadic(),
    custom("CASE OF", &[Any, Any, Any], case_of).variadic(),
    custom("IF", &[Boolean, Any, Any], case),
    custom("COALESCE", &[Any], coalesce).variadic(),
    custom("IFNULL", &[Any, Any], coalesce),
    custom("NULLIF", &[Any, Any], |call, mut args| {
        let common = call.common(&mut args)?;
        let ty = Some(args[0].ty)
            .filter(|ty| !ty.is_null())
            .unwrap_or(common);
        call.lenient(args, ty, |args| {
            let value = args.get(0)?;
            Ok(value
                .compare(args.get(1)?)
                .is_ne()
                .then(|| value.owned())
                .into())
        })
    }),
    custom("GREATEST", &[Any], |call, args| {
        extreme(call, args, Ordering::Greater)
    })
    .variadic(),
    custom("LEAST", &[Any], |call, args| {
        extreme(call, args, Ordering::Less)
    })
    .variadic(),
];

fn compare(call: &mut Call<'_>, mut args: Vec<Expr>, holds: fn(Ordering) -> bool) -> Result<Expr> {
    call.common(&mut args)?;
    call.build(Operation::Compare(holds), args, BOOLEAN)
}

fn equals(call: &mut Call<'_>, a: &Expr, b: Expr) -> Result<Expr> {
    compare(&mut call.named("="), vec![a.clone(), b], Ordering::is_eq)
}

fn between(call: &mut Call<'_>, mut args: Vec<Expr>) -> Result<Expr> {
    call.common(&mut args)?;
    let [value, low, high] = call.exactly(args)?;
    let value = value.shared(call.slots);
    let bounds = vec![
        compare(
            &mut call.named(">="),
            vec![value.clone(), low],
            Ordering::is_ge,
        )?,
        compare(&mut call.named("<="), vec![value, high], Ordering::is_le)?,
    ];
    call.named("AND")
        .build(Operation::Decided(false), bounds, BOOLEAN)
}

/// Constants are searched by halving, since lists of thousands of addresses are common.
fn among(call: &mut Call<'_>, mut items: Vec<Expr>) -> Result<Expr> {
    call.common(&mut items)?;
    let value = items.remove(0);
    let (mut sorted, others): (Vec<_>, Vec<_>) = items
        .into_iter()
        .partition(|item| item.value().is_some_and(|item| !item.is_null()));
    sorted.sort_by(|a, b| {
        a.value()
            .zip(b.value())
            .map_or(Ordering::Equal, |(a, b)| a.compare(&b))
    });
    if others.is_empty() {
        sorted.insert(0, value);
        return call.build(Operation::Among, sorted, BOOLEAN);
    }
    let value = value.shared(call.slots);
    sorted.insert(0, value.clone());
    let mut tests = vec![call.build(Operation::Among, sorted, BOOLEAN)?];
    for item in others {
        tests.push(equals(call, &value, item)?);
    }
    call.named("OR")
        .build(Operation::Decided(true), tests, BOOLEAN)
}

fn case(call: &mut Call<'_>, mut args: Vec<Expr>) -> Result<Expr> {
    let (pairs, otherwise) = args.as_chunks_mut();
    if let Some([condition, _]) = pairs
        .iter()
        .find(|[condition, _]| BOOLEAN.common(condition.ty).is_none())
    {
        return Err(call.mismatch(condition, "a BOOLEAN"));
    }
    let results = pairs.iter_mut().map(|[_, result]| result).chain(otherwise);
    let ty = call.unify(Kind::Null.one(), results)?;
    call.build(Operation::Case, args, ty)
}

fn case_of(call: &mut Call<'_>, mut args: Vec<Expr>) -> Result<Expr> {
    let value = args.remove(0).shared(call.slots);
    for [candidate, _] in args.as_chunks_mut().0 {
        *candidate = equals(call, &value, candidate.clone())?;
    }
    case(&mut call.named("CASE"), args)
}

fn coalesce(call: &mut Call<'_>, mut args: Vec<Expr>) -> Result<Expr> {
    let ty = call.common(&mut args)?;
    call.build(Operation::Coalesce, args, ty)
}

fn extreme(call: &mut Call<'_>, mut args: Vec<Expr>, better: Ordering) -> Result<Expr> {
    let ty = call.common(&mut args)?;
    call.strict(args, ty, move |args| {
        let best = args.0.iter().reduce(|best, next| {
            if next.compare(best) == better {
                next
            } else {
                best
            }
        });
        Ok(best.map(Datum::owned).into())
    })
}
