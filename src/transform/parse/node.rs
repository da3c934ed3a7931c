//! Builds single nodes: calls, columns, literals and casts.

use sqlparser::ast::{self, Value};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Location;

use super::tokens::Tokens;
use crate::model::Result;
use crate::transform::syntax::{SyntaxNode, Term};
use crate::transform::types::{CastTarget, Kind};

pub fn negate(negated: bool, node: SyntaxNode) -> SyntaxNode {
    if negated {
        SyntaxNode::call("NOT", vec![node])
    } else {
        node
    }
}

/// A unit of time, passed as text.
pub fn unit(name: impl ToString, at: Location) -> SyntaxNode {
    SyntaxNode::leaf(Term::Text(name.to_string().to_uppercase()), at)
}

pub fn column(parts: &[&ast::Ident]) -> SyntaxNode {
    let mut names: Vec<&str> = parts.iter().map(|part| part.value.as_str()).collect();
    let name = names.pop().unwrap_or_default().to_owned();
    let qualifier = (!names.is_empty()).then(|| names.join("."));
    SyntaxNode::leaf(
        Term::Column { qualifier, name },
        parts
            .first()
            .map_or(Location::empty(), |part| part.span.start),
    )
}

pub fn literal(tokens: &Tokens<'_>, value: &ast::ValueWithSpan) -> Result<SyntaxNode> {
    let at = value.span.start;
    let term = match &value.value {
        Value::Null => Term::Null,
        Value::Boolean(value) => Term::Boolean(*value),
        Value::Number(digits, _) => Term::Number(digits.clone()),
        Value::SingleQuotedString(text) | Value::UnicodeStringLiteral(text)
            if !text.contains('\0') =>
        {
            Term::Text(text.clone())
        }
        Value::HexStringLiteral(digits) => Term::Bytes(hex::decode(digits).map_err(|_| {
            tokens
                .sql
                .error(at, "bytes are written as pairs of hex digits")
        })?),
        _ => return Err(tokens.refuse(at, "this kind of literal")),
    };
    Ok(SyntaxNode::leaf(term, at))
}

pub fn typed_literal(tokens: &Tokens<'_>, typed: &ast::TypedString) -> Result<SyntaxNode> {
    let mut node = cast(
        tokens,
        literal(tokens, &typed.value)?,
        &typed.data_type,
        false,
    )?;
    // The literal shows as many digits after the seconds as it is written with.
    if let (
        Term::Cast { target, .. },
        ast::DataType::Timestamp(None, _),
        Value::SingleQuotedString(text),
    ) = (&mut node.term, &typed.data_type, &typed.value.value)
    {
        let digits = text
            .split_once('.')
            .map_or(0, |(_, fraction)| fraction.len().min(9));
        *target = CastTarget::plain(Kind::Timestamp(digits as u8));
    }
    Ok(node)
}

pub fn cast(
    tokens: &Tokens<'_>,
    arg: SyntaxNode,
    data_type: &ast::DataType,
    or_null: bool,
) -> Result<SyntaxNode> {
    let (at, name) = (arg.at, data_type.to_string().to_uppercase());
    let target = CastTarget::named(&name).ok_or_else(|| {
        tokens
            .refuse(tokens.find(Keyword::AS, at), &format!("the type {name}"))
            .remedy(format!("use {}", CastTarget::NAMES))
    })?;
    Ok(SyntaxNode {
        term: Term::Cast { target, or_null },
        args: vec![arg],
        at,
    })
}
