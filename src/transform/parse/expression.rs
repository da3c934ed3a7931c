//! Expressions: every operator and special form becomes a call by name.

use std::rc::Rc;

use sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CastKind, CeilFloorKind, Expr, FunctionArg, FunctionArgExpr,
    FunctionArguments, InTarget, Subscript, TrimWhereField, UnaryOperator,
};
use sqlparser::keywords::Keyword;

use super::aggregate::AggregateReader;
use super::node::{cast, column, literal, negate, typed_literal, unit};
use super::tokens::{Tokens, dotted};
use crate::model::{Error, Result};
use crate::transform::functions;
use crate::transform::limits::DEPTH;
use crate::transform::syntax::{Input, Query, SyntaxNode, Term};

pub struct ExpressionReader<'a> {
    pub tokens: &'a Tokens<'a>,
    pub subquery: &'a dyn Fn(&ast::Query) -> Result<Rc<Query>>,
}

impl ExpressionReader<'_> {
    pub fn read(&self, expr: &Expr) -> Result<SyntaxNode> {
        self.node(expr, 1)
    }

    fn node(&self, expr: &Expr, depth: usize) -> Result<SyntaxNode> {
        if depth > DEPTH {
            return Err(self.tokens.too_deep(self.tokens.start(expr)));
        }
        let depth = depth + 1;
        let of = |name: &str, args: &[&Expr]| self.call(name, args.iter().copied(), depth);
        let is = |negated, name: &str, arg: &Expr| Ok(negate(negated, of(name, &[arg])?));
        match expr {
            Expr::Identifier(name) => Ok(column(&[name])),
            Expr::CompoundIdentifier(parts) => Ok(column(&parts.iter().collect::<Vec<_>>())),
            Expr::CompoundFieldAccess { root, access_chain } => {
                self.element(expr, root, access_chain, depth)
            }
            Expr::Nested(inner) => self.node(inner, depth - 1),
            Expr::Value(value) => literal(self.tokens, value),
            Expr::TypedString(typed) => typed_literal(self.tokens, typed),
            Expr::Function(function) => self.function(function, depth),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right, depth),
            Expr::UnaryOp {
                op: UnaryOperator::Not,
                expr,
            } => of("NOT", &[expr]),
            Expr::UnaryOp {
                op: UnaryOperator::Plus,
                expr,
            } => of("UNARY +", &[expr]),
            Expr::UnaryOp {
                op: UnaryOperator::Minus,
                expr,
            } => Ok(match self.node(expr, depth)? {
                SyntaxNode {
                    term: Term::Number(digits),
                    at,
                    ..
                } if !digits.starts_with('-') => {
                    SyntaxNode::leaf(Term::Number(format!("-{digits}")), at)
                }
                node => SyntaxNode::call("NEGATE", vec![node]),
            }),
            Expr::IsNull(arg) | Expr::IsUnknown(arg) => is(false, "IS NULL", arg),
            Expr::IsNotNull(arg) | Expr::IsNotUnknown(arg) => is(true, "IS NULL", arg),
            Expr::IsTrue(arg) => is(false, "IS TRUE", arg),
            Expr::IsNotTrue(arg) => is(true, "IS TRUE", arg),
            Expr::IsFalse(arg) => is(false, "IS FALSE", arg),
            Expr::IsNotFalse(arg) => is(true, "IS FALSE", arg),
            Expr::IsDistinctFrom(a, b) => of("IS DISTINCT FROM", &[a, b]),
            Expr::IsNotDistinctFrom(a, b) => Ok(negate(true, of("IS DISTINCT FROM", &[a, b])?)),
            Expr::IsJson {
                expr,
                kind,
                unique_keys: None,
                negated,
            } => {
                let text = self.node(expr, depth)?;
                let kind = kind.as_ref().map_or("VALUE".into(), ToString::to_string);
                let kind = SyntaxNode::leaf(Term::Text(kind), text.at);
                Ok(negate(
                    *negated,
                    SyntaxNode::call("IS JSON", vec![text, kind]),
                ))
            }
            Expr::In {
                expr,
                target: InTarget::List(items),
                negated,
                ..
            } => Ok(negate(
                *negated,
                self.call("IN", [&**expr].into_iter().chain(items), depth)?,
            )),
            Expr::In {
                expr,
                target: InTarget::Subquery(query),
                negated,
                ..
            } => {
                let value = self.node(expr, depth)?;
                let node = SyntaxNode {
                    term: Term::In(Input::Query((self.subquery)(query)?)),
                    at: value.at,
                    args: vec![value],
                };
                Ok(negate(*negated, node))
            }
            Expr::Exists { subquery, negated } => {
                let query = (self.subquery)(subquery)?;
                let at = query.selects[0].at;
                let node = SyntaxNode::leaf(Term::Exists(Input::Query(query)), at);
                Ok(negate(*negated, node))
            }
            Expr::Between {
                expr,
                negated,
                low,
                high,
            } => Ok(negate(*negated, of("BETWEEN", &[expr, low, high])?)),
            Expr::Like {
                negated,
                any: false,
                expr: text,
                pattern,
                escape_char,
            }
            | Expr::ILike {
                negated,
                any: false,
                expr: text,
                pattern,
                escape_char,
            } => {
                let name = if matches!(expr, Expr::Like { .. }) {
                    "LIKE"
                } else {
                    "ILIKE"
                };
                let args = [&**text, pattern].into_iter().chain(escape_char.as_deref());
                Ok(negate(*negated, self.call(name, args, depth)?))
            }
            Expr::Case {
                case_token,
                operand,
                conditions,
                else_result,
                ..
            } => {
                let name = if operand.is_some() { "CASE OF" } else { "CASE" };
                let pairs = conditions
                    .iter()
                    .flat_map(|when| [&when.condition, &when.result]);
                let args = operand
                    .as_deref()
                    .into_iter()
                    .chain(pairs)
                    .chain(else_result.as_deref());
                Ok(SyntaxNode {
                    at: case_token.0.span.start,
                    ..self.call(name, args, depth)?
                })
            }
            Expr::Cast {
                kind,
                expr,
                data_type,
                format: None,
            } => {
                let or_null = matches!(kind, CastKind::TryCast | CastKind::SafeCast);
                cast(self.tokens, self.node(expr, depth)?, data_type, or_null)
            }
            Expr::Array(array) => self.call("ARRAY", &array.elem, depth),
            Expr::Extract { field, expr, .. } => self.with_unit("EXTRACT", field, expr, depth),
            Expr::Floor { expr, field } => self.rounding("FLOOR", expr, field, depth),
            Expr::Ceil { expr, field } => self.rounding("CEIL", expr, field, depth),
            Expr::Position { expr, r#in } => of("POSITION", &[expr, r#in]),
            Expr::Substring {
                expr,
                substring_from: Some(from),
                substring_for,
                ..
            } => self.call(
                "SUBSTRING",
                [&**expr, from].into_iter().chain(substring_for.as_deref()),
                depth,
            ),
            Expr::Overlay {
                expr,
                overlay_what,
                overlay_from,
                overlay_for,
            } => {
                let args = [&**expr, overlay_what, overlay_from].into_iter();
                self.call("OVERLAY", args.chain(overlay_for.as_deref()), depth)
            }
            Expr::Trim {
                trim_where,
                trim_what,
                expr,
                trim_characters: None,
            } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "LTRIM",
                    Some(TrimWhereField::Trailing) => "RTRIM",
                    _ => "TRIM",
                };
                self.call(
                    name,
                    [&**expr].into_iter().chain(trim_what.as_deref()),
                    depth,
                )
            }
            _ => Err(self.unsupported(expr)),
        }
    }

    fn unsupported(&self, expr: &Expr) -> Error {
        let at = self.tokens.start(expr);
        let subquery = |at| {
            self.tokens
                .refuse(at, "this kind of subquery")
                .remedy("use EXISTS or IN, or join to it in FROM")
        };
        match expr {
            Expr::Subquery(_) => subquery(at),
            Expr::In { .. } | Expr::AnyOp { .. } | Expr::AllOp { .. } => {
                subquery(self.tokens.find(Keyword::SELECT, at))
            }
            Expr::SimilarTo { .. } => self
                .tokens
                .refuse(self.tokens.find(Keyword::SIMILAR, at), "SIMILAR TO")
                .remedy("use LIKE or REGEXP(text, pattern)"),
            Expr::Interval(_) => self
                .tokens
                .refuse(at, "an INTERVAL by itself")
                .remedy("add it to a time, or subtract it from one"),
            _ => self
                .tokens
                .refuse(at, "this kind of expression")
                .remedy("docs/sql.md lists the operators and functions"),
        }
    }

    fn call<'e>(
        &self,
        name: &str,
        args: impl IntoIterator<Item = &'e Expr>,
        depth: usize,
    ) -> Result<SyntaxNode> {
        let args = args.into_iter().map(|arg| self.node(arg, depth));
        Ok(SyntaxNode::call(name, args.collect::<Result<_>>()?))
    }

    fn with_unit(
        &self,
        name: &str,
        field: impl ToString,
        time: &Expr,
        depth: usize,
    ) -> Result<SyntaxNode> {
        let time = self.node(time, depth)?;
        Ok(SyntaxNode::call(name, vec![unit(field, time.at), time]))
    }

    fn rounding(
        &self,
        name: &str,
        arg: &Expr,
        field: &CeilFloorKind,
        depth: usize,
    ) -> Result<SyntaxNode> {
        match field {
            CeilFloorKind::DateTimeField(ast::DateTimeField::NoDateTime) => {
                self.call(name, [arg], depth)
            }
            CeilFloorKind::DateTimeField(field) => {
                self.with_unit(&format!("{name} TO"), field, arg, depth)
            }
            CeilFloorKind::Scale(scale) => Err(self
                .tokens
                .sql
                .error(scale.span.start, format!("{name} takes 1 argument"))),
        }
    }

    /// `list[1]` or `stream.list[1]`.
    fn element(
        &self,
        whole: &Expr,
        root: &Expr,
        chain: &[AccessExpr],
        depth: usize,
    ) -> Result<SyntaxNode> {
        let [path @ .., AccessExpr::Subscript(Subscript::Index { index })] = chain else {
            return Err(self.unsupported(whole));
        };
        let list = if path.is_empty() {
            self.node(root, depth)?
        } else {
            let steps = path.iter().map(|step| match step {
                AccessExpr::Dot(part) => part,
                AccessExpr::Subscript(_) => whole,
            });
            let names = [root].into_iter().chain(steps).map(|part| match part {
                Expr::Identifier(name) => Ok(name),
                _ => Err(self.unsupported(whole)),
            });
            column(&names.collect::<Result<Vec<_>>>()?)
        };
        Ok(SyntaxNode::call("[]", vec![list, self.node(index, depth)?]))
    }

    fn binary<'e>(
        &self,
        mut left: &'e Expr,
        op: &BinaryOperator,
        right: &'e Expr,
        depth: usize,
    ) -> Result<SyntaxNode> {
        use BinaryOperator::{And, Minus, Or, Plus, StringConcat};
        if matches!(op, Plus | Minus) {
            if let Some(sum) = self.plus_interval(left, *op == Minus, right, depth)? {
                return Ok(sum);
            }
            if *op == Plus
                && let Some(sum) = self.plus_interval(right, false, left, depth)?
            {
                return Ok(sum);
            }
        }
        // A chain of these is one call, so that its length does not count as depth.
        let mut operands = vec![right];
        while let Expr::BinaryOp {
            left: next,
            op: same @ (And | Or | StringConcat),
            right,
        } = left
            && same == op
        {
            operands.push(right);
            left = next;
        }
        operands.push(left);
        let name = op.to_string();
        if functions::check_name(&name).is_err() {
            return Err(self
                .tokens
                .refuse(self.tokens.start(left), &format!("the operator {name}")));
        }
        self.call(&name, operands.into_iter().rev(), depth)
    }

    /// `time + INTERVAL '1' DAY` or `time + days * INTERVAL '1' DAY`; `None` for any other sum.
    fn plus_interval(
        &self,
        time: &Expr,
        minus: bool,
        term: &Expr,
        depth: usize,
    ) -> Result<Option<SyntaxNode>> {
        let (interval, factor) = match term {
            Expr::Nested(inner) => return self.plus_interval(time, minus, inner, depth),
            Expr::Interval(interval) => (interval, None),
            Expr::BinaryOp {
                left,
                op: BinaryOperator::Multiply,
                right,
            } => match (&**left, &**right) {
                (Expr::Interval(interval), factor) | (factor, Expr::Interval(interval)) => {
                    (interval, Some(factor))
                }
                _ => return Ok(None),
            },
            _ => return Ok(None),
        };
        let value = self.node(&interval.value, depth)?;
        let at = value.at;
        let mut count = match (value.term, &interval.last_field) {
            (Term::Text(count) | Term::Number(count), None) if count.parse::<i64>().is_ok() => {
                SyntaxNode::leaf(Term::Number(count), at)
            }
            _ => {
                return Err(self
                    .tokens
                    .refuse(at, "this kind of INTERVAL")
                    .remedy("write a whole number of one unit, such as INTERVAL '36' HOUR"));
            }
        };
        if let Some(factor) = factor {
            count = SyntaxNode::call("*", vec![self.node(factor, depth)?, count]);
        }
        if minus {
            count = SyntaxNode::call("NEGATE", vec![count]);
        }
        let field = interval.leading_field.as_ref().map(ToString::to_string);
        Ok(Some(SyntaxNode::call(
            "TIMESTAMPADD",
            vec![
                unit(field.unwrap_or_default(), at),
                count,
                self.node(time, depth)?,
            ],
        )))
    }

    fn function(&self, function: &ast::Function, depth: usize) -> Result<SyntaxNode> {
        let written = dotted(&function.name);
        let (name, at) = (written.text.to_uppercase(), written.at);
        let aggregates = AggregateReader {
            tokens: self.tokens,
            expression: &|expr| self.node(expr, depth),
        };
        if let Some(node) = aggregates.read(&name, at, function)? {
            return Ok(node);
        }
        if name == "UNNEST" {
            return Err(self.tokens.refuse_unnest(at));
        }
        functions::check_name(&name).map_err(|error| self.tokens.sql.point(at, error))?;
        let unusual = || {
            self.tokens
                .refuse(at, &format!("this way of calling {name}"))
        };
        let plain = function.within_group.is_empty()
            && function.null_treatment.is_none()
            && function.filter.is_none();
        let args = match &function.args {
            FunctionArguments::None => &[][..],
            FunctionArguments::List(list)
                if plain && list.clauses.is_empty() && list.duplicate_treatment.is_none() =>
            {
                &list.args
            }
            _ => return Err(unusual()),
        };
        let takes_unit = matches!(name.as_str(), "TIMESTAMPADD" | "TIMESTAMPDIFF");
        let args = args.iter().enumerate().map(|(index, arg)| match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Identifier(word)))
                if takes_unit && index == 0 =>
            {
                Ok(unit(&word.value, word.span.start))
            }
            FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)) => self.node(arg, depth),
            _ => Err(unusual()),
        });
        Ok(SyntaxNode {
            at,
            ..SyntaxNode::call(&name, args.collect::<Result<_>>()?)
        })
    }
}
