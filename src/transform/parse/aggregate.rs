//! Aggregates, ROW_NUMBER, and the orders that they take.

use sqlparser::ast::{
    self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, NullTreatment, OrderByExpr, OrderBySort, WindowType,
};
use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::Location;

use super::node::negate;
use super::tokens::{IN_THE_SINK, KEEP_THE_FIRST, Tokens};
use crate::model::Result;
use crate::transform::syntax::{Aggregate, AggregateFunction, Direction, SyntaxNode, Term};
use crate::transform::types::{CastTarget, Kind};

const SUPPORTED: [&str; 11] = [
    "COUNT",
    "SUM",
    "AVG",
    "MIN",
    "MAX",
    "ARRAY_AGG",
    "LISTAGG",
    "STRING_AGG",
    "BOOL_AND",
    "BOOL_OR",
    "ANY_VALUE",
];

const UNSUPPORTED: [&str; 9] = [
    "FIRST_VALUE",
    "LAST_VALUE",
    "COLLECT",
    "JSON_ARRAYAGG",
    "JSON_OBJECTAGG",
    "STDDEV_POP",
    "STDDEV_SAMP",
    "VAR_POP",
    "VAR_SAMP",
];

pub struct AggregateReader<'a> {
    pub tokens: &'a Tokens<'a>,
    pub expression: &'a dyn Fn(&ast::Expr) -> Result<SyntaxNode>,
}

impl AggregateReader<'_> {
    /// `None` for a function of one row.
    pub fn read(
        &self,
        name: &str,
        at: Location,
        function: &ast::Function,
    ) -> Result<Option<SyntaxNode>> {
        if let Some(window) = &function.over {
            return self.row_number(name, at, function, window).map(Some);
        }
        if UNSUPPORTED.contains(&name) {
            let remedy = match name {
                "FIRST_VALUE" | "LAST_VALUE" => KEEP_THE_FIRST,
                "COLLECT" | "JSON_ARRAYAGG" | "JSON_OBJECTAGG" => "use ARRAY_AGG or LISTAGG",
                _ => "work it out from COUNT(x), SUM(x) and SUM(x * x)",
            };
            let error = self.tokens.refuse(at, &format!("the aggregate {name}"));
            return Err(error.remedy(remedy));
        }
        match SUPPORTED.contains(&name) {
            true => self.aggregate(name, at, function).map(Some),
            false => Ok(None),
        }
    }

    /// As in Flink, NULL is the lowest value unless the order says otherwise.
    pub fn order(&self, keys: &[OrderByExpr]) -> Result<Vec<(SyntaxNode, Direction)>> {
        let key = |key: &OrderByExpr| {
            let node = (self.expression)(&key.expr)?;
            if matches!(key.options.sort, Some(OrderBySort::Using(_))) || key.with_fill.is_some() {
                return Err(self.tokens.refuse(node.at, "this kind of order"));
            }
            let descending = key.options.sort == Some(OrderBySort::Desc);
            let nulls_last = key.options.nulls_first.map_or(descending, |first| !first);
            let direction = Direction {
                descending,
                nulls_last,
            };
            Ok((node, direction))
        };
        keys.iter().map(key).collect()
    }

    fn row_number(
        &self,
        name: &str,
        at: Location,
        function: &ast::Function,
        window: &WindowType,
    ) -> Result<SyntaxNode> {
        if name != "ROW_NUMBER" {
            let over = self.tokens.find(Keyword::OVER, at);
            let error = self.tokens.refuse(over, &format!("{name} with OVER"));
            return Err(error.remedy(format!(
                "use ROW_NUMBER, or join the rows to a GROUP BY of them; or {IN_THE_SINK}"
            )));
        }
        let is_bare =
            matches!(&function.args, FunctionArguments::List(list) if list.args.is_empty());
        let window = match window {
            WindowType::WindowSpec(window)
                if is_bare
                    && function.filter.is_none()
                    && window.window_name.is_none()
                    && window.window_frame.is_none()
                    && !window.order_by.is_empty() =>
            {
                window
            }
            _ => {
                let error = self.tokens.refuse(at, "this way of calling ROW_NUMBER");
                return Err(error.remedy("write ROW_NUMBER() OVER (PARTITION BY a ORDER BY b)"));
            }
        };
        let partition = window.partition_by.iter().map(self.expression);
        let mut args = partition.collect::<Result<Vec<_>>>()?;
        let (order, directions): (Vec<_>, _) = self.order(&window.order_by)?.into_iter().unzip();
        args.extend(order);
        let term = Term::RowNumber(directions);
        Ok(SyntaxNode { term, args, at })
    }

    fn aggregate(&self, name: &str, at: Location, function: &ast::Function) -> Result<SyntaxNode> {
        let unusual = || (self.tokens).refuse(at, &format!("this way of calling {name}"));
        let FunctionArguments::List(list) = &function.args else {
            return Err(unusual());
        };
        let distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        let always = SyntaxNode::leaf(Term::Boolean(true), at);
        let args = list.args.iter().map(|arg| match arg {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)) => (self.expression)(arg),
            FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if name == "COUNT" && !distinct => {
                Ok(always.clone())
            }
            _ => Err(unusual()),
        });
        let mut args = args.collect::<Result<Vec<_>>>()?;
        if name.starts_with("BOOL_") && args.len() == 1 {
            args = vec![SyntaxNode::call("AND", args)];
        }
        let (value, function_of) = match (name, &args[..]) {
            ("COUNT", [value]) => (value, AggregateFunction::Count),
            ("COUNT", [_, _, ..]) => {
                return Err(
                    unusual().remedy("count the rows of a SELECT DISTINCT of those columns")
                );
            }
            ("SUM" | "AVG", [value]) => (value, AggregateFunction::Sum),
            ("MIN" | "BOOL_AND" | "ANY_VALUE", [value]) => (value, AggregateFunction::Min),
            ("MAX" | "BOOL_OR", [value]) => (value, AggregateFunction::Max),
            ("ARRAY_AGG", [value]) => (value, AggregateFunction::Array),
            ("LISTAGG", [value]) => (value, AggregateFunction::Text(",".into())),
            ("LISTAGG" | "STRING_AGG", [value, separator]) => match &separator.term {
                Term::Text(text) => (value, AggregateFunction::Text(text.clone())),
                _ => {
                    return Err(self.tokens.sql.needs_constant_text(separator.at, name));
                }
            },
            _ => return Err(unusual()),
        };
        let (mut order, mut nulls) = (self.order(&function.within_group)?, function.null_treatment);
        for clause in &list.clauses {
            match clause {
                FunctionArgumentClause::OrderBy(keys) => order.extend(self.order(keys)?),
                FunctionArgumentClause::IgnoreOrRespectNulls(given) => nulls = Some(*given),
                _ => return Err(unusual()),
            }
        }
        let is_list = matches!(
            function_of,
            AggregateFunction::Array | AggregateFunction::Text(_)
        );
        if !is_list && !order.is_empty() {
            return Err(unusual());
        }
        let filter = function.filter.as_deref().map(self.expression);
        let mut filter = filter.transpose()?.unwrap_or(always);
        let parts = [value, &filter]
            .into_iter()
            .chain(order.iter().map(|(key, _)| key));
        let mut nodes = parts.flat_map(SyntaxNode::all);
        if let Some(inner) =
            nodes.find(|node| matches!(node.term, Term::Aggregate(_) | Term::RowNumber(_)))
        {
            let error = self
                .tokens
                .sql
                .error(inner.at, "an aggregate cannot hold another, or ROW_NUMBER");
            return Err(error.remedy("work the inner one out in a subquery"));
        }
        drop(nodes);
        if nulls == Some(NullTreatment::IgnoreNulls) {
            let is_null = SyntaxNode::call("IS NULL", vec![value.clone()]);
            filter = SyntaxNode::call("AND", vec![filter, negate(true, is_null)]);
        }
        let (keys, order): (Vec<_>, Vec<_>) = order.into_iter().unzip();
        let node = |function| SyntaxNode {
            term: Term::Aggregate(Aggregate {
                function,
                distinct,
                order: order.clone(),
            }),
            args: [&[value.clone(), filter.clone()], &keys[..]].concat(),
            at,
        };
        if name != "AVG" {
            return Ok(node(function_of));
        }
        let sum = SyntaxNode {
            term: Term::Cast {
                target: CastTarget::plain(Kind::Decimal),
                or_null: false,
            },
            args: vec![node(function_of)],
            at,
        };
        let count = node(AggregateFunction::Count);
        Ok(SyntaxNode::call("/", vec![sum, count]))
    }
}
