//! Functions of text. Positions and lengths count characters, from 1.

use super::call::Call;
use super::cast::cast;
use super::convert::{join, utf8};
use super::signature::Param::{Any, Binary, Number, Text};
use super::signature::{BOOLEAN, BYTES, Function, INT, TEXT, custom, plain};
use crate::model::Result;
use crate::transform::datum::{Args, Datum, Outcome, check_size};
use crate::transform::decimal;
use crate::transform::expr::Expr;
use crate::transform::infer;
use crate::transform::types::{CastTarget, Kind};

pub const TABLE: &[Function] = &[
    custom("||, CONCAT", &[Any], concat).variadic(),
    custom("CONCAT_WS", &[Text, Any], |call, args| {
        call.lenient(as_texts(call, args)?, TEXT, |args| {
            if args.get(0)?.is_null() {
                return Ok(Datum::Null);
            }
            let present = (1..args.0.len()).filter(|index| !args.0[*index].is_null());
            Ok(join(present.map(|index| args.text(index)), args.text(0)?)?.into())
        })
    })
    .variadic(),
    plain("LOWER", &[Text], TEXT, |args| {
        Ok(args.text(0)?.to_lowercase().into())
    }),
    plain("UPPER", &[Text], TEXT, |args| {
        Ok(args.text(0)?.to_uppercase().into())
    }),
    plain("INITCAP", &[Text], TEXT, initcap),
    plain(
        "CHAR_LENGTH, CHARACTER_LENGTH, LENGTH",
        &[Text],
        INT,
        |args| Ok(args.text(0)?.chars().count().into()),
    ),
    plain("OCTET_LENGTH", &[Binary], INT, |args| {
        Ok(args.bytes(0)?.len().into())
    }),
    plain("TRIM, BTRIM", &[Text, Text], TEXT, |args| {
        Ok(args.text(0)?.trim_matches(trimmed(args)?).into())
    })
    .optional(1),
    plain("LTRIM", &[Text, Text], TEXT, |args| {
        Ok(args.text(0)?.trim_start_matches(trimmed(args)?).into())
    })
    .optional(1),
    plain("RTRIM", &[Text, Text], TEXT, |args| {
        Ok(args.text(0)?.trim_end_matches(trimmed(args)?).into())
    })
    .optional(1),
    plain("SUBSTRING", &[Text, Number, Number], TEXT, substring).optional(1),
    plain("LEFT", &[Text, Number], TEXT, |args| {
        Ok(split(args.text(0)?, args.int(1)?).0.into())
    }),
    plain("RIGHT", &[Text, Number], TEXT, |args| {
        let text = args.text(0)?;
        Ok(split(text, length(text).saturating_sub(args.int(1)?))
            .1
            .into())
    }),
    plain("OVERLAY", &[Text, Text, Number, Number], TEXT, overlay).optional(1),
    plain("POSITION, LOCATE", &[Text, Text, Number], INT, |args| {
        Ok(position(
            args.text(0)?,
            args.text(1)?,
            args.optional(2, Args::int)?.unwrap_or(1),
        )
        .into())
    })
    .optional(1),
    plain("INSTR", &[Text, Text], INT, |args| {
        Ok(position(args.text(1)?, args.text(0)?, 1).into())
    }),
    plain("STARTSWITH", &[Binary, Binary], BOOLEAN, |args| {
        Ok(args.bytes(0)?.starts_with(args.bytes(1)?).into())
    }),
    plain("ENDSWITH", &[Binary, Binary], BOOLEAN, |args| {
        Ok(args.bytes(0)?.ends_with(args.bytes(1)?).into())
    }),
    plain("REPLACE", &[Text, Text, Text], TEXT, |args| {
        Ok(join(args.text(0)?.split(args.text(1)?).map(Ok), args.text(2)?)?.into())
    }),
    plain("REPEAT", &[Text, Number], TEXT, |args| {
        let (text, times) = (args.text(0)?, count(args.int(1)?));
        check_size(text.len().saturating_mul(times))?;
        Ok(text.repeat(times).into())
    }),
    plain("REVERSE", &[Text], TEXT, |args| {
        Ok(args.text(0)?.chars().rev().collect::<String>().into())
    }),
    plain("LPAD", &[Text, Number, Text], TEXT, |args| {
        Ok(padding(args)?.map(|(text, pad)| pad + text).into())
    }),
    plain("RPAD", &[Text, Number, Text], TEXT, |args| {
        Ok(padding(args)?
            .map(|(text, pad)| text.to_owned() + &pad)
            .into())
    }),
    plain("SPLIT_INDEX", &[Text, Text, Number], TEXT, |args| {
        let index = usize::try_from(args.int(2)?)
            .ok()
            .filter(|_| args.text(0).is_ok_and(|text| !text.is_empty()));
        let mut parts = parts(args)?;
        Ok(index.and_then(|index| parts.nth(index)).into())
    }),
    plain("SPLIT", &[Text, Text], Kind::Text.list(), |args| {
        check_size(parts(args)?.count().saturating_mul(8))?;
        Ok(Datum::List(parts(args)?.map(Datum::from).collect()))
    }),
    plain("ASCII", &[Text], INT, |args| {
        Ok(args.text(0)?.chars().next().map_or(0, |c| c as i64).into())
    }),
    plain("CHR", &[Number], TEXT, |args| match args.int(0)? {
        ..0 => Ok("".into()),
        code => Ok(utf8(char::from(code as u8).to_string().into())?.into()),
    }),
    custom("IS_DIGIT", &[Text], |call, args| {
        test(call, args, |text| {
            text.bytes().all(|byte| byte.is_ascii_digit())
        })
    }),
    custom("IS_ALPHA", &[Text], |call, args| {
        test(call, args, |text| text.chars().all(char::is_alphabetic))
    }),
    custom("IS_DECIMAL", &[Text], |call, args| {
        test(call, args, |text| decimal::parse(text).is_some())
    }),
];

fn concat(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let bytes = |arg: &Expr| arg.ty == BYTES;
    if args.iter().any(bytes) && args.iter().all(|arg| bytes(arg) || arg.ty.is_null()) {
        return call.strict(args, BYTES, |args| {
            check_size(args.0.iter().map(Datum::size).sum())?;
            let parts = (0..args.0.len()).map(|index| args.bytes(index));
            Ok(parts.collect::<Result<Vec<_>>>()?.concat().into())
        });
    }
    call.strict(as_texts(call, args)?, TEXT, |args| {
        Ok(join((0..args.0.len()).map(|index| args.text(index)), "")?.into())
    })
}

/// Any single value may be joined to text. Bytes are then spelled as graph-node spells them.
fn as_texts(call: &Call<'_>, args: Vec<Expr>) -> Result<Vec<Expr>> {
    let as_text = |arg: Expr| match arg.ty {
        ty if ty.list => Err(call.mismatch(&arg, "a STRING")),
        BYTES => {
            let op = call.kernel(true, |args| {
                Ok(format!("0x{}", hex::encode(args.bytes(0)?)).into())
            });
            let facts = infer::of_hex_spelling(&arg);
            call.finish(op, vec![arg], TEXT, facts)
        }
        _ => cast(call, arg, CastTarget::plain(Kind::Text), false),
    };
    args.into_iter().map(as_text).collect()
}

/// False for NULL and for empty text.
fn test(call: &Call<'_>, args: Vec<Expr>, holds: fn(&str) -> bool) -> Result<Expr> {
    call.lenient(args, BOOLEAN, move |args| {
        Ok(args
            .text(0)
            .is_ok_and(|text| !text.is_empty() && holds(text))
            .into())
    })
}

fn length(text: &str) -> i64 {
    text.chars().count() as i64
}

fn count(number: i64) -> usize {
    usize::try_from(number).unwrap_or(0)
}

/// The first `characters` characters, and the rest.
fn split(text: &str, characters: i64) -> (&str, &str) {
    let end = text.char_indices().nth(count(characters));
    text.split_at(end.map_or(text.len(), |(index, _)| index))
}

fn trimmed(args: Args<'_>) -> Result<impl Fn(char) -> bool> {
    let mut characters: Vec<char> = args
        .optional(1, Args::text)?
        .unwrap_or(" ")
        .chars()
        .collect();
    characters.sort_unstable();
    Ok(move |c| characters.binary_search(&c).is_ok())
}

fn parts(args: Args<'_>) -> Result<impl Iterator<Item = &str>> {
    let separator = args.text(1)?;
    // An empty separator also matches at both ends.
    Ok(args
        .text(0)?
        .split(separator)
        .filter(|part| !separator.is_empty() || !part.is_empty()))
}

fn substring(args: Args<'_>) -> Outcome {
    let (text, wanted) = (
        args.text(0)?,
        args.optional(2, Args::int)?.unwrap_or(i64::MAX),
    );
    let start = match args.int(1)? {
        start @ 1.. => start - 1,
        0 => 0,
        from_end => length(text) + from_end,
    };
    let rest = if start < 0 { "" } else { split(text, start).1 };
    Ok((wanted >= 0).then(|| split(rest, wanted).0).into())
}

fn overlay(args: Args<'_>) -> Outcome {
    let (text, patch, start) = (args.text(0)?, args.text(1)?, args.int(2)?);
    if start < 1 || start > length(text) {
        return Ok(text.into());
    }
    let (before, rest) = split(text, start - 1);
    let after = split(rest, args.optional(3, Args::int)?.unwrap_or(length(patch))).1;
    Ok(join([before, patch, after].into_iter().map(Ok), "")?.into())
}

fn position(needle: &str, text: &str, from: i64) -> i64 {
    if needle.is_empty() {
        return 1;
    }
    let (skipped, rest) = split(text, from.saturating_sub(1));
    let before = rest.split_once(needle).map(|(before, _)| before);
    before.map_or(0, |before| length(skipped) + length(before) + 1)
}

/// The text cut to the length, and what fills it up to the length.
fn padding(args: Args<'_>) -> Result<Option<(&str, String)>> {
    let (wanted, pad) = (args.int(1)?, args.text(2)?);
    if wanted < 0 || pad.is_empty() {
        return Ok(None);
    }
    check_size(count(wanted))?;
    let text = split(args.text(0)?, wanted).0;
    Ok(Some((
        text,
        pad.chars()
            .cycle()
            .take(count(wanted - length(text)))
            .collect(),
    )))
}

fn initcap(args: Args<'_>) -> Outcome {
    let mut in_word = false;
    let letters = args.text(0)?.chars().map(|c| {
        match std::mem::replace(&mut in_word, c.is_ascii_alphanumeric()) {
            true => c.to_ascii_lowercase(),
            false => c.to_ascii_uppercase(),
        }
    });
    Ok(letters.collect::<String>().into())
}
