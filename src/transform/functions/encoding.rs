//! Hex, base64, character sets and digests.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bigdecimal::Signed;
use md5::Md5;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::call::{Call, Run};
use super::convert::utf8;
use super::signature::Param::{Any, Binary, Number, Text};
use super::signature::{BYTES, Function, TEXT, custom, plain, volatile};
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Outcome, check_size};
use crate::transform::expr::Expr;
use crate::transform::types::{Kind, SqlType};

pub const TABLE: &[Function] = &[
    custom("HEX", &[Any], |call, args| match args[0].ty {
        TEXT | BYTES => call.strict(args, TEXT, |args| {
            Ok(hex::encode_upper(growing(args)?).into())
        }),
        ty if !ty.list && ty.kind != Kind::Boolean && ty.kind <= Kind::BigInt => {
            call.strict(args, TEXT, hex_of_number)
        }
        _ => Err(call.mismatch(&args[0], "a whole number, a STRING or BYTES")),
    }),
    plain("UNHEX", &[Text], BYTES, |args| {
        let text = args.text(0)?;
        let digits = text.strip_prefix("0x").unwrap_or(text);
        Ok(hex::decode("0".repeat(digits.len() % 2) + digits)
            .ok()
            .into())
    }),
    plain("TO_BASE64", &[Binary], TEXT, |args| {
        Ok(BASE64_STANDARD.encode(growing(args)?).into())
    }),
    plain("FROM_BASE64", &[Text], TEXT, |args| {
        let bytes = BASE64_STANDARD.decode(args.text(0)?);
        Ok(utf8(bytes.map_err(|_| Error::definite("the text is not base64"))?)?.into())
    }),
    custom("ENCODE", &[Text, Text], |call, args| {
        in_utf8(call, args, BYTES, |args| Ok(args.bytes(0)?.to_vec().into()))
    }),
    custom("DECODE", &[Binary, Text], |call, args| {
        in_utf8(call, args, TEXT, |args| {
            Ok(utf8(args.bytes(0)?.to_vec())?.into())
        })
    }),
    plain("MD5", &[Binary], TEXT, digest::<Md5>),
    plain("SHA224", &[Binary], TEXT, digest::<Sha224>),
    plain("SHA256", &[Binary], TEXT, digest::<Sha256>),
    plain("SHA384", &[Binary], TEXT, digest::<Sha384>),
    plain("SHA512", &[Binary], TEXT, digest::<Sha512>),
    plain("SHA2", &[Binary, Number], TEXT, |args| {
        match args.int(1)? {
            224 => digest::<Sha224>(args),
            256 => digest::<Sha256>(args),
            384 => digest::<Sha384>(args),
            512 => digest::<Sha512>(args),
            _ => Err(Error::definite("SHA2 takes 224, 256, 384 or 512 bits")),
        }
    }),
    volatile("UUID", &[], TEXT, |_| {
        // Version 4, variant 1.
        let bits = fastrand::u128(..) & !(0xf << 76 | 0x3 << 62) | 0x4 << 76 | 0x2 << 62;
        let mut text = format!("{bits:032x}");
        [20, 16, 12, 8]
            .into_iter()
            .for_each(|index| text.insert(index, '-'));
        Ok(text.into())
    }),
];

/// The input of an encoding that is up to twice as long.
fn growing(args: Args<'_>) -> Result<&[u8]> {
    let bytes = args.bytes(0)?;
    check_size(bytes.len() * 2).map(|()| bytes)
}

fn hex_of_number(args: Args<'_>) -> Outcome {
    if let Some(small) = args.number(0)?.to_i64() {
        return Ok(format!("{small:X}").into());
    }
    let (whole, _) = args.big(0)?.with_scale(0).into_bigint_and_scale();
    if whole.is_negative() {
        return Err(Error::definite(
            "HEX of a negative number that does not fit 64 bits",
        ));
    }
    Ok(format!("{whole:X}").into())
}

fn in_utf8(call: &Call<'_>, args: Vec<Expr>, ty: SqlType, run: Run) -> Result<Expr> {
    if !matches!(
        call.constant_text(&args[1])?.to_uppercase().as_str(),
        "UTF-8" | "UTF8"
    ) {
        let error = call
            .sql
            .error(args[1].at, "only the character set 'UTF-8' is supported");
        return Err(error.remedy("for hex, use HEX and UNHEX"));
    }
    call.strict(args, ty, run)
}

fn digest<D: Digest>(args: Args<'_>) -> Outcome {
    Ok(hex::encode(D::digest(args.bytes(0)?)).into())
}
