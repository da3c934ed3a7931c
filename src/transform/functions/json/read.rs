//! The functions that read JSON.

use super::document::Document;
use super::path::{Miss, Path};
use super::write::to_json;
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Datum, Outcome, check_size};
use crate::transform::expr::Expr;
use crate::transform::functions::call::Call;
use crate::transform::functions::cast::cast;
use crate::transform::functions::convert::convert;
use crate::transform::functions::signature::Param::{Any, Text};
use crate::transform::functions::signature::{BOOLEAN, Function, TEXT, custom, plain};
use crate::transform::types::{CastTarget, Kind};

pub const TABLE: &[Function] = &[
    custom("IS JSON", &[Text, Text], |call, args| {
        call.lenient(args, BOOLEAN, |args| {
            let Ok(json) = args.text(0).and_then(Document::parse) else {
                return Ok(false.into());
            };
            Ok(Datum::Boolean(match args.text(1)? {
                "SCALAR" => json.is_scalar(),
                "ARRAY" => json.is_array(),
                "OBJECT" => json.is_object(),
                _ => true,
            }))
        })
    }),
    plain("JSON_UNQUOTE", &[Text], TEXT, |args| {
        let text = args.text(0)?;
        let quoted = text.starts_with('"') && text.ends_with('"');
        let content = quoted.then(|| Document::parse(text)?.unquoted());
        Ok(content.and_then(Result::ok).unwrap_or(text.into()).into())
    }),
    custom("JSON_EXISTS", &[Text, Text, Text], exists),
    custom(
        "JSON_VALUE",
        &[Text, Text, Text, Text, Any, Text, Any],
        value,
    ),
    custom("JSON_QUERY", &[Text; 6], query),
];

fn path(call: &Call<'_>, arg: &Expr) -> Result<Path> {
    Path::parse(&call.constant_text(arg)?).map_err(|error| call.sql.point(arg.at, error))
}

fn returning(
    call: &Call<'_>,
    arg: &Expr,
    allows: fn(&CastTarget) -> bool,
    choices: &str,
) -> Result<CastTarget> {
    let name = call.constant_text(arg)?;
    CastTarget::named(&name).filter(allows).ok_or_else(|| {
        let message = format!("{} cannot return {name}", call.name);
        call.sql.error(arg.at, message).remedy(choices)
    })
}

/// Of the arguments `on_empty` and `on_error`, the one that applies, unless it says `ERROR`.
fn fallback(miss: Miss, args: Args<'_>, on_empty: usize, on_error: usize) -> Result<usize> {
    let (index, error) = match miss {
        Miss::Empty => (on_empty, Error::definite("the JSON path finds nothing")),
        Miss::Error(error) => (on_error, error),
    };
    match args.text(index)? {
        "ERROR" => Err(error.remedy("choose another result than ERROR, or filter with WHERE")),
        _ => Ok(index),
    }
}

fn exists(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let path = path(call, &args[1])?;
    call.strict(args, BOOLEAN, move |args| match path.find(args.text(0)?) {
        Ok(_) => Ok(true.into()),
        Err(Miss::Empty) => Ok(false.into()),
        Err(miss) => {
            let choice = args.text(fallback(miss, args, 2, 2)?)?;
            Ok((choice != "UNKNOWN").then_some(choice == "TRUE").into())
        }
    })
}

fn value(call: &mut Call<'_>, mut args: Vec<Expr>) -> Result<Expr> {
    let path = path(call, &args[1])?;
    let choices = "name a type that is no array, or use JSON_QUERY";
    let target = returning(call, &args[2], |target| !target.ty.list, choices)?;
    for index in [4, 6] {
        let mut default = args[index].clone();
        // It is then spelled as a boolean in the JSON would be.
        if default.ty == BOOLEAN && target.ty == TEXT {
            default = to_json(call, vec![default])?;
        }
        args[index] = cast(call, default, target, false)?;
    }
    let read = move |text: &str| {
        let found = path.find(text)?;
        let found = Document::parse(&found)?;
        if !found.is_scalar() {
            return Err(path.miss("the JSON has an array or an object at that path"));
        }
        Ok(convert(&found.unquoted()?.into(), Kind::Text, target)?)
    };
    call.lenient(args, target.ty, move |args| {
        if args.get(0)?.is_null() {
            return Ok(Datum::Null);
        }
        read(args.text(0)?).or_else(|miss| Ok(args.get(fallback(miss, args, 3, 5)? + 1)?.owned()))
    })
}

fn query(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let path = path(call, &args[1])?;
    let is_text = |target: &CastTarget| target.ty.kind == Kind::Text;
    let target = returning(call, &args[2], is_text, "name STRING or ARRAY<STRING>")?;
    for choice in &args[4..] {
        if target.ty.list && call.constant_text(choice)? == "EMPTY OBJECT" {
            let error = call
                .sql
                .error(call.at, "an ARRAY cannot be an EMPTY OBJECT");
            return Err(error.remedy("write EMPTY ARRAY"));
        }
    }
    let result = move |json: &str| {
        let json = Document::parse(json)?;
        let result = match target.ty.list {
            true => items(json)?,
            false => json.compact().into(),
        };
        convert(&result, Kind::Text, target)
    };
    let read = move |args: Args<'_>| {
        let found = path.find(args.text(0)?)?;
        let found = Document::parse(&found)?;
        let wraps = match args.text(3)? {
            "WITHOUT" => false,
            "WITH CONDITIONAL" => !found.is_array(),
            _ => true,
        };
        match wraps {
            true => Ok(result(&format!("[{}]", found.text()))?),
            false if found.is_scalar() => Err(path.miss("the JSON has a scalar at that path")),
            false => Ok(result(found.text())?),
        }
    };
    call.strict(args, target.ty, move |args| {
        read(args).or_else(|miss| match args.text(fallback(miss, args, 4, 5)?)? {
            "EMPTY ARRAY" => result("[]"),
            "EMPTY OBJECT" => result("{}"),
            _ => Ok(Datum::Null),
        })
    })
}

fn items(array: Document<'_>) -> Outcome {
    if !array.is_array() {
        return Err(Error::definite("the JSON has no array at that path"));
    }
    let (mut items, mut bytes) = (Vec::new(), 0);
    array.children(|_, item| {
        bytes += item.text().len() + size_of::<Datum<'_>>();
        check_size(bytes)?;
        items.push(
            (!item.is_null())
                .then(|| item.unquoted())
                .transpose()?
                .into(),
        );
        Ok(())
    })?;
    Ok(Datum::List(items))
}
