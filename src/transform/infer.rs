//! The [`Facts`] of each operation's result, from those of its arguments.

use super::datum::Datum;
use super::expr::Expr;
use super::facts::{
    AFFIX_BYTES, CHAIN, ConcatKind, FIELD, Facts, GID, ID, JoinedKey, VID, alphabet,
};
use super::types::{CastBound, CastTarget, Kind};

/// The common functions that give NULL only for a NULL argument.
const TOTAL: &str = "+, -, *, /, %, MOD, NEGATE, ABS, SIGN, ROUND, TRUNCATE, FLOOR, CEIL, CEILING, \
    =, <>, <, <=, >, >=, AND, OR, NOT, IN, LIKE, GREATEST, LEAST, ||, CONCAT, CONCAT_WS, LOWER, \
    UPPER, TRIM, LEFT, RIGHT, SUBSTRING, SUBSTR, REPLACE, HEX, MD5, SHA256, TO_TIMESTAMP_LTZ, \
    FROM_UNIXTIME, DATE_FORMAT, EXTRACT, FLOOR TO, CEIL TO, TIMESTAMPADD, YEAR, MONTH, HOUR";

/// Of the function or operator `name` applied to `args`.
pub fn of_call(name: &str, args: &[Expr]) -> Facts {
    let (mut facts, is_required) = (of_values(name, args), |arg: &Expr| arg.facts.required);
    facts.required = match (name, args.as_chunks::<2>()) {
        ("COALESCE" | "IFNULL", _) => args.iter().any(is_required),
        ("CASE" | "IF", (pairs, [otherwise])) => {
            is_required(otherwise) && pairs.iter().all(|[_, result]| is_required(result))
        }
        _ => TOTAL.split(", ").any(|total| total == name) && args.iter().all(is_required),
    };
    facts.concat = match name {
        "||" | "CONCAT" => Some(ConcatKind::Plain),
        "CONCAT_WS" => Some(ConcatKind::WithSeparator),
        _ => None,
    };
    if let "COALESCE" | "IFNULL" = name {
        let keys = args.iter().map_while(|arg| arg.facts.coalesces);
        facts.coalesces = keys.reduce(|all, next| JoinedKey {
            sides: all.sides | if next.part == all.part { next.sides } else { 0 },
            ..all
        });
        if let Some(key) = facts.coalesces.filter(|key| key.sides == key.all_sides) {
            facts.determines |= key.part;
            facts.required |= key.required;
        }
    }
    facts
}

fn of_values(name: &str, args: &[Expr]) -> Facts {
    let unknown = Facts::reading(args.iter().fold(0, |all, arg| all | arg.facts.reads));
    let encoding = |arg: &Expr, letters: &str, fixed_length| Facts {
        determines: arg.facts.determines,
        never_null: arg.facts.never_null,
        alphabet: alphabet(letters),
        fixed_length,
        ..unknown.clone()
    };
    match (name, args) {
        ("||" | "CONCAT", _) => of_concatenation(args, unknown),
        ("=", [a, b]) => {
            let pins = |a: &Expr, b: &Expr| {
                a.field().is_some() && a.facts.reads == CHAIN && b.value().is_some()
            };
            Facts {
                pins_chain: pins(a, b) || pins(b, a),
                ..unknown
            }
        }
        ("DATE_FORMAT" | "FROM_UNIXTIME", [_, pattern]) => Facts {
            fixed_length: matches!(pattern.value(), Some(Datum::Text(it)) if has_fixed_length(&it)),
            ..unknown
        },
        ("ARRAY_DISTINCT", _) => Facts {
            distinct_items: true,
            ..unknown
        },
        ("AND", _) => Facts {
            pins_chain: args.iter().any(|arg| arg.facts.pins_chain),
            ..unknown
        },
        ("CONCAT_WS", [separator, parts @ ..]) => {
            let mut joined = Vec::new();
            for part in parts {
                let mut part = part.clone();
                // A NULL takes its separator with it, so such a part could look like anything.
                if !part.facts.never_null {
                    part.facts = Facts::reading(part.facts.reads | FIELD);
                }
                joined.extend([part, separator.clone()]);
            }
            joined.pop();
            let facts = of_concatenation(&joined, unknown.clone());
            match parts.iter().all(|part| part.facts.never_null) {
                true => facts,
                false => Facts {
                    determines: facts.determines,
                    ..unknown
                },
            }
        }
        // A negative number is spelled as the positive one 2^64 above it.
        ("HEX", [arg]) if arg.ty.kind > Kind::Int8 && arg.ty.kind.is_number() => Facts {
            determines: 0,
            ..encoding(arg, "0123456789ABCDEF", false)
        },
        ("HEX", [arg]) => encoding(arg, "0123456789ABCDEF", false),
        // Collisions of MD5 can be made at will, by anyone who can choose an id.
        ("MD5", [arg]) => Facts {
            determines: 0,
            ..encoding(arg, "0123456789abcdef", true)
        },
        ("SHA224" | "SHA256" | "SHA384" | "SHA512", [arg]) => {
            encoding(arg, "0123456789abcdef", true)
        }
        ("SHA2", [arg, bits]) if bits.facts.is_fixed_per_feed() => {
            encoding(arg, "0123456789abcdef", true)
        }
        ("LOWER" | "UPPER", [arg]) => arg.facts.with_case(name == "UPPER").unwrap_or(unknown),
        ("TO_BASE64" | "REVERSE" | "NEGATE", [arg]) => Facts {
            determines: arg.facts.determines,
            ..unknown
        },
        ("+" | "-", [a, b]) if a.facts.is_fixed_per_feed() || b.facts.is_fixed_per_feed() => {
            Facts {
                determines: a.facts.determines | b.facts.determines,
                ..unknown
            }
        }
        ("COALESCE" | "IFNULL", [first, ..]) if first.facts.never_null => first.facts.clone(),
        ("CASE" | "IF", _) => {
            let (pairs, otherwise) = args.as_chunks();
            // All the rows of a feed then take the same branch.
            if !pairs
                .iter()
                .all(|[condition, _]| condition.facts.is_fixed_per_feed())
            {
                return unknown;
            }
            let results = pairs.iter().map(|[_, result]| result).chain(otherwise);
            let determines =
                results.fold(ID | VID | GID, |all, result| all & result.facts.determines);
            Facts {
                determines,
                ..unknown
            }
        }
        _ => unknown,
    }
}

/// Of what a pattern of time writes.
fn has_fixed_length(pattern: &str) -> bool {
    let mut fields = pattern.split(|c: char| !c.is_alphabetic());
    fields.all(|field| ["", "yyyy", "MM", "dd", "HH", "mm", "ss"].contains(&field))
}

pub fn of_cast(arg: &Expr, target: CastTarget, or_null: bool) -> Facts {
    let (from, to) = (arg.ty.kind, target.ty.kind);
    let whole = from.is_number() && from < Kind::Decimal;
    let lossless = match target.bound {
        CastBound::Length { length, padded } => {
            whole && from <= Kind::Int8 && length >= 20 && !padded
        }
        _ => whole && to.is_number() || matches!(to, Kind::Text | Kind::Bytes),
    };
    let mut facts = Facts::reading(arg.facts.reads);
    facts.required = arg.facts.required && !or_null;
    if !lossless || arg.ty.list {
        return facts;
    }
    facts.determines = arg.facts.determines;
    facts.never_null = arg.facts.never_null && !or_null;
    facts.unsigned = arg.facts.unsigned && whole;
    if to == Kind::Text && from.is_number() {
        facts.alphabet = alphabet(if whole { "0123456789" } else { "0123456789." });
        facts.leading_minus = !arg.facts.unsigned;
    } else if to == Kind::Text && from == Kind::Boolean {
        facts.alphabet = alphabet("TRUEFALS");
    }
    facts.fixed_length = from.is_time();
    facts
}

/// Of bytes spelled as `0x` and hex.
pub fn of_hex_spelling(arg: &Expr) -> Facts {
    Facts {
        determines: arg.facts.determines,
        never_null: arg.facts.never_null,
        required: arg.facts.required,
        alphabet: alphabet("0123456789abcdefx"),
        ..Facts::reading(arg.facts.reads)
    }
}

/// A concatenation determines the parts that can be cut out of it again: those whose ends can
/// be found one after another from the left, or from the right, and a single one between them.
fn of_concatenation(parts: &[Expr], unknown: Facts) -> Facts {
    let forward: Vec<&Expr> = parts.iter().collect();
    let backward: Vec<&Expr> = parts.iter().rev().collect();
    let left = delimited(&forward, |facts| facts.alphabet);
    let right = delimited(&backward, Facts::full_alphabet);
    let all_found = left + right + 1 >= parts.len();
    let found = |index: usize| all_found || index < left || index >= parts.len() - right;
    let facts = || parts.iter().map(|part| &part.facts);
    Facts {
        determines: facts()
            .enumerate()
            .filter(|(index, _)| found(*index))
            .fold(0, |all, (_, part)| all | part.determines),
        never_null: facts().all(|part| part.never_null),
        alphabet: facts().try_fold(0, |all, part| Some(all | part.full_alphabet()?)),
        fixed_length: facts().all(|part| part.fixed_length || part.is_fixed_per_feed()),
        prefix: affix(&forward, |facts| &facts.prefix),
        suffix: affix(&backward, |facts| &facts.suffix),
        ..unknown
    }
}

/// How many of the first parts end at a place that can be found: after a fixed length, or by a
/// constant next to them with a character that they cannot hold.
fn delimited(parts: &[&Expr], letters: fn(&Facts) -> Option<u128>) -> usize {
    let ends = |index: usize, part: &Facts| {
        let separator = parts.get(index + 1).filter(|next| next.value().is_some());
        let separator = separator.and_then(|next| next.facts.alphabet);
        part.fixed_length
            || part.is_fixed_per_feed()
            || letters(part)
                .zip(separator)
                .is_some_and(|(own, next)| next & !own != 0)
    };
    let numbered = parts.iter().enumerate();
    numbered
        .take_while(|(index, part)| ends(*index, &part.facts))
        .count()
}

/// The bytes that every value has at one end.
fn affix(parts: &[&Expr], end: fn(&Facts) -> &Vec<u8>) -> Vec<u8> {
    let constants = parts
        .iter()
        .take_while(|part| part.value().is_some())
        .count();
    let known = parts
        .iter()
        .take(constants + 1)
        .flat_map(|part| end(&part.facts));
    known.take(AFFIX_BYTES).copied().collect()
}
