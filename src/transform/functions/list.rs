//! Arrays: flat, and counted from 1.

use super::call::{Call, Run};
use super::convert::{join, to_text};
use super::signature::Param::{Any, List, Number, Text};
use super::signature::{BOOLEAN, Function, INT, TEXT, custom, plain};
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Datum, Outcome, check_size};
use crate::transform::expr::Expr;
use crate::transform::types::SqlType;

pub const TABLE: &[Function] = &[
    custom("ARRAY", &[Any], |call, mut args| {
        let ty = call.common(&mut args)?;
        if let Some(nested) = args.iter().find(|arg| arg.ty.list) {
            return Err(call.mismatch(nested, "a single value"));
        }
        call.lenient(args, ty.kind.list(), |args| collect(args.0.iter()))
    })
    .variadic(),
    plain("CARDINALITY", &[List], INT, |args| {
        Ok(args.list(0)?.len().into())
    }),
    custom("[]", &[List, Number], |call, args| {
        giving_item(call, args, |args| {
            let index = usize::try_from(args.int(1)?.saturating_sub(1)).unwrap_or(usize::MAX);
            Ok(args.list(0)?.get(index).map(Datum::owned).into())
        })
    }),
    custom("ELEMENT", &[List], |call, args| {
        giving_item(call, args, |args| match args.list(0)? {
            items @ ([] | [_]) => Ok(items.first().map(Datum::owned).into()),
            _ => Err(Error::definite("ELEMENT of an array with several items")
                .remedy("take the first with [1]")),
        })
    }),
    custom("ARRAY_MIN", &[List], |call, args| {
        giving_item(call, args, |args| {
            Ok(present(args)?
                .min_by(|a, b| a.compare(b))
                .map(Datum::owned)
                .into())
        })
    }),
    custom("ARRAY_MAX", &[List], |call, args| {
        giving_item(call, args, |args| {
            Ok(present(args)?
                .max_by(|a, b| a.compare(b))
                .map(Datum::owned)
                .into())
        })
    }),
    custom("ARRAY_CONTAINS", &[List, Any], |call, args| {
        with_item(call, args, Some(BOOLEAN), |args| {
            Ok(find(args)?.is_some().into())
        })
    }),
    custom("ARRAY_POSITION", &[List, Any], |call, args| {
        with_item(call, args, Some(INT), |args| {
            let position = find(args)?.map_or(0, |index| index + 1);
            Ok((!args.get(1)?.is_null()).then_some(position).into())
        })
    }),
    custom("ARRAY_REMOVE", &[List, Any], |call, args| {
        with_item(call, args, None, |args| {
            let unwanted = args.get(1)?;
            collect(
                args.list(0)?
                    .iter()
                    .filter(|item| item.compare(unwanted).is_ne()),
            )
        })
    }),
    custom("ARRAY_APPEND", &[List, Any], |call, args| {
        with_item(call, args, None, |args| {
            collect(args.list(0)?.iter().chain([args.get(1)?]))
        })
    }),
    custom("ARRAY_PREPEND", &[List, Any], |call, args| {
        with_item(call, args, None, |args| {
            collect([args.get(1)?].into_iter().chain(args.list(0)?))
        })
    }),
    custom("ARRAY_REVERSE", &[List], |call, args| {
        giving_list(call, args, |args| collect(args.list(0)?.iter().rev()))
    }),
    custom("ARRAY_DISTINCT", &[List], |call, args| {
        giving_list(call, args, distinct)
    }),
    custom("ARRAY_SLICE", &[List, Number, Number], |call, args| {
        giving_list(call, args, slice)
    })
    .optional(1),
    custom("ARRAY_CONCAT", &[List], |call, mut args| {
        let ty = call.common(&mut args)?.kind.list();
        call.strict(args, ty, |args| {
            collect(
                (0..args.0.len())
                    .flat_map(|index| args.list(index))
                    .flatten(),
            )
        })
    })
    .variadic(),
    custom("ARRAY_JOIN", &[List, Text, Text], |call, args| {
        let kind = args[0].ty.kind;
        call.strict(args, TEXT, move |args| {
            let items = args.list(0)?.iter().filter_map(|item| {
                if item.is_null() {
                    args.0.get(2)
                } else {
                    Some(item)
                }
            });
            Ok(join(items.map(|item| to_text(item, kind)), args.text(1)?)?.into())
        })
    })
    .optional(1),
];

fn giving_item(call: &Call<'_>, args: Vec<Expr>, run: Run) -> Result<Expr> {
    let ty = args[0].ty.kind.one();
    call.strict(args, ty, run)
}

fn giving_list(call: &Call<'_>, args: Vec<Expr>, run: Run) -> Result<Expr> {
    let ty = args[0].ty.kind.list();
    call.strict(args, ty, run)
}

/// A function of an array and a value that may be NULL. Without `ty`, it gives an array.
fn with_item(call: &Call<'_>, mut args: Vec<Expr>, ty: Option<SqlType>, run: Run) -> Result<Expr> {
    let item = call.unify(args[0].ty.kind.one(), &mut args[1..])?;
    if item.list {
        return Err(call.mismatch(&args[1], "a single value"));
    }
    call.lenient(
        args,
        ty.unwrap_or(item.kind.list()),
        move |args| match args.get(0)? {
            Datum::Null => Ok(Datum::Null),
            _ => run(args),
        },
    )
}

fn collect<'a>(items: impl Iterator<Item = &'a Datum<'a>>) -> Outcome {
    let list = Datum::List(items.map(Datum::owned).collect());
    check_size(list.size()).map(|()| list)
}

fn present(args: Args<'_>) -> Result<impl Iterator<Item = &Datum<'_>>> {
    Ok(args.list(0)?.iter().filter(|item| !item.is_null()))
}

fn find(args: Args<'_>) -> Result<Option<usize>> {
    let wanted = args.get(1)?;
    Ok(args
        .list(0)?
        .iter()
        .position(|item| item.compare(wanted).is_eq()))
}

fn distinct(args: Args<'_>) -> Outcome {
    let mut items: Vec<_> = args.list(0)?.iter().enumerate().collect();
    items.sort_by(|a, b| a.1.compare(b.1));
    items.dedup_by(|a, b| a.1.compare(b.1).is_eq());
    items.sort_by_key(|(index, _)| *index);
    collect(items.into_iter().map(|(_, item)| item))
}

/// Both ends are included, 0 is the first item, and a negative position counts from the end.
fn slice(args: Args<'_>) -> Outcome {
    let items = args.list(0)?;
    let position = |given: i64| match given {
        ..0 => (items.len() as i64 + 1 + given).max(0) as usize,
        _ => given.max(1) as usize,
    };
    let end = args.optional(2, Args::int)?.map_or(items.len(), position);
    collect(
        items
            .iter()
            .take(end)
            .skip(position(args.int(1)?).saturating_sub(1)),
    )
}
