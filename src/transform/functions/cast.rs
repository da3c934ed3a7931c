//! CAST and TRY_CAST: which casts there are. `convert` does them.

use super::call::{Call, SECONDS_TO_TIME};
use super::convert::convert;
use crate::model::Result;
use crate::transform::datum::Datum;
use crate::transform::expr::Expr;
use crate::transform::infer;
use crate::transform::types::{CastBound, CastTarget, Kind, SqlType};

pub fn cast(call: &Call<'_>, arg: Expr, target: CastTarget, or_null: bool) -> Result<Expr> {
    let (from, to) = (arg.ty, target.ty);
    if from.is_null() || keeps_every_value(from, target) {
        return Ok(Expr { ty: to, ..arg });
    }
    let countable = |kind: Kind| kind.is_number() || kind == Kind::Boolean;
    let items_convert = from
        .common(SqlType {
            kind: to.kind,
            ..from
        })
        .is_some()
        || from.kind == Kind::Text
        || to.kind == Kind::Text
        || countable(from.kind) && countable(to.kind);
    if !(items_convert && from.list == to.list || to == Kind::Text.one()) {
        return Err(call
            .sql
            .error(arg.at, format!("{from} cannot be cast to {to}"))
            .remedy(match (from.kind, to.kind) {
                (from, to) if from.is_number() && to.is_time() => SECONDS_TO_TIME,
                (from, to) if from.is_time() && to.is_number() => {
                    "count its seconds with EXTRACT(EPOCH FROM time)"
                }
                _ => "docs/sql.md lists the casts",
            }));
    }
    let op = call.kernel(true, move |args| {
        match convert(args.get(0)?, from.kind, target) {
            Err(_) if or_null => Ok(Datum::Null),
            outcome => outcome,
        }
    });
    let facts = infer::of_cast(&arg, target, or_null);
    call.finish(op, vec![arg], to, facts)
}

/// Whether the cast changes only the type, so that a column can still be copied unread.
fn keeps_every_value(from: SqlType, target: CastTarget) -> bool {
    from.common(target.ty) == Some(target.ty)
        && match target.bound {
            CastBound::None => true,
            CastBound::Bits(bits) => bits >= 32,
            _ => false,
        }
}
