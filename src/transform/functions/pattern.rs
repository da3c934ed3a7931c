//! LIKE and regular expressions. Both run on an automaton, so no pattern takes exponential time.

use regex::Regex;

use super::call::Call;
use super::convert::join;
use super::signature::Param::{Number, Text};
use super::signature::{BOOLEAN, Function, TEXT, custom};
use crate::model::{Error, Result, printable};
use crate::transform::datum::{Args, Datum, Outcome};
use crate::transform::expr::Expr;
use crate::transform::types::SqlType;

pub const TABLE: &[Function] = &[
    custom("LIKE", &[Text, Text, Text], |call, args| {
        matching(call, args, BOOLEAN, |args| like(args, "s"), is_match)
    })
    .optional(1),
    custom("ILIKE", &[Text, Text, Text], |call, args| {
        matching(call, args, BOOLEAN, |args| like(args, "si"), is_match)
    })
    .optional(1),
    custom("REGEXP", &[Text, Text], |call, args| {
        matching(call, args, BOOLEAN, regular, is_match)
    }),
    custom("REGEXP_REPLACE", &[Text, Text, Text], |call, args| {
        matching(call, args, TEXT, regular, |regex, args| {
            Ok(join(regex.split(args.text(0)?).map(Ok), args.text(2)?)?.into())
        })
    }),
    custom("REGEXP_EXTRACT", &[Text, Text, Number], |call, args| {
        matching(call, args, TEXT, regular, |regex, args| {
            let group = usize::try_from(args.optional(2, Args::int)?.unwrap_or(0)).ok();
            let found = regex
                .captures(args.text(0)?)
                .zip(group)
                .filter(|(groups, group)| *group < groups.len());
            Ok(found
                .and_then(|(groups, group)| Some(groups.get(group)?.as_str()))
                .into())
        })
    })
    .optional(1),
];

/// Compiles the pattern once if it is a constant, and otherwise for each row.
fn matching(
    call: &Call<'_>,
    args: Vec<Expr>,
    ty: SqlType,
    compile: fn(Args<'_>) -> Result<Regex>,
    run: fn(&Regex, Args<'_>) -> Outcome,
) -> Result<Expr> {
    let known: Vec<Datum<'_>> = args
        .iter()
        .map(|arg| arg.value().unwrap_or(Datum::Null))
        .collect();
    let pattern_parts = if call.name.ends_with("LIKE") {
        &known[1..]
    } else {
        &known[1..2]
    };
    if pattern_parts.iter().any(Datum::is_null) {
        return call.strict(args, ty, move |args| run(&compile(args)?, args));
    }
    let regex = compile(Args(&known)).map_err(|error| call.sql.point(args[1].at, error))?;
    call.strict(args, ty, move |args| run(&regex, args))
}

fn is_match(regex: &Regex, args: Args<'_>) -> Outcome {
    Ok(regex.is_match(args.text(0)?).into())
}

fn regex(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| {
        let error = error.to_string();
        let cause = error.rsplit("error: ").next().unwrap_or_default();
        Error::definite(format!("the pattern is not valid: {}", printable(cause)))
    })
}

fn regular(args: Args<'_>) -> Result<Regex> {
    regex(args.text(1)?)
}

fn like(args: Args<'_>, flags: &str) -> Result<Regex> {
    let escape = args
        .optional(2, Args::text)?
        .map(str::parse::<char>)
        .transpose();
    let escape = escape.map_err(|_| Error::definite("ESCAPE needs exactly one character"))?;
    let mut pattern = format!(r"(?{flags})\A");
    let mut characters = args.text(1)?.chars();
    while let Some(c) = characters.next() {
        let literal = match c {
            _ if Some(c) == escape => characters
                .next()
                .ok_or_else(|| Error::definite("the pattern ends with its escape character"))?,
            '%' | '_' => {
                pattern.push_str(if c == '%' { ".*" } else { "." });
                continue;
            }
            _ => c,
        };
        pattern.push_str(&regex::escape(literal.encode_utf8(&mut [0; 4])));
    }
    regex(&(pattern + r"\z"))
}
