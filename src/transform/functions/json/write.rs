//! The functions that build JSON.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use chrono::SecondsFormat;

use super::document::Document;
use crate::model::Result;
use crate::transform::datum::{Args, Datum, check_size};
use crate::transform::expr::Expr;
use crate::transform::functions::call::Call;
use crate::transform::functions::convert::{join, to_text};
use crate::transform::functions::signature::Param::{Any, Text};
use crate::transform::functions::signature::{Function, TEXT, custom, plain};
use crate::transform::functions::time_format::calendar;
use crate::transform::types::Kind;

pub const TABLE: &[Function] = &[
    custom("JSON_STRING", &[Any], to_json),
    plain("JSON_QUOTE", &[Text], TEXT, |args| {
        let quoted = quote(args.text(0)?)?.replace('/', r"\/");
        check_size(quoted.len()).map(|()| quoted.into())
    }),
    plain("JSON", &[Text], TEXT, |args| {
        let text = Some(args.text(0)?).filter(|text| !text.trim().is_empty());
        let json = text.map(Document::parse).transpose();
        let json = json.map_err(|error| error.remedy("test it first with IS JSON"))?;
        Ok(json.map(Document::compact).into())
    }),
    custom("JSON_ARRAY", &[Text], |call, args| {
        call.lenient(args, TEXT, |args| {
            let items = (1..args.0.len()).filter_map(|index| member(args, index).transpose());
            Ok(format!("[{}]", join(items, ",")?).into())
        })
    })
    .variadic(),
    custom("JSON_OBJECT", &[Text], object).variadic(),
];

pub fn to_json(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let kind = args[0].ty.kind;
    call.strict(
        args,
        TEXT,
        move |args| Ok(spell(args.get(0)?, kind)?.into()),
    )
}

/// As in Flink, the members are in the order of their keys, and a repeated key has its last value.
fn object(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let mut indexes = BTreeMap::new();
    for (index, key) in args.iter().enumerate().skip(1).step_by(2) {
        indexes.insert(call.constant_text(key)?, index + 1);
    }
    call.lenient(args, TEXT, move |args| {
        let members = indexes.iter().filter_map(|(key, index)| {
            let value = member(args, *index).transpose()?;
            Some(value.and_then(|value| Ok(format!("{}:{value}", quote(key)?))))
        });
        Ok(format!("{{{}}}", join(members, ",")?).into())
    })
}

/// An argument that is JSON already, or `None` to leave it out.
fn member(args: Args<'_>, index: usize) -> Result<Option<&str>> {
    Ok(match args.get(index)? {
        Datum::Null => (args.text(0)? == "NULL ON NULL").then_some("null"),
        _ => Some(args.text(index)?),
    })
}

fn spell(value: &Datum<'_>, kind: Kind) -> Result<String> {
    match value {
        Datum::Null => Ok("null".into()),
        Datum::Boolean(value) => Ok(value.to_string()),
        Datum::Number(number) => Ok(number.to_text()),
        Datum::Text(text) => quote(text),
        Datum::Bytes(bytes) => quote(&BASE64_STANDARD.encode(bytes)),
        Datum::Time(_) if kind == Kind::Date => quote(&to_text(value, kind)?),
        Datum::Time(micros) => {
            quote(&calendar(*micros)?.to_rfc3339_opts(SecondsFormat::AutoSi, true))
        }
        Datum::List(items) => {
            let items = items.iter().map(|item| spell(item, kind));
            Ok(format!("[{}]", join(items, ",")?))
        }
    }
}

fn quote(text: &str) -> Result<String> {
    check_size(text.len())?;
    let quoted = serde_json::Value::from(text).to_string();
    check_size(quoted.len()).map(|()| quoted)
}
