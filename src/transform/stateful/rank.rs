//! ROW_NUMBER, LIMIT, and a key that entities share.

use sqlparser::tokenizer::Location;

use super::keys::{Keys, Parts, smallest};
use super::operators::Operators;
use crate::model::{BlockRange, Error, Result, Scalar, Type};
use crate::transform::datum::Datum;
use crate::transform::expr::Expr;
use crate::transform::facts::{FIELD, Facts, KEY_PARTS, STATE, VID};
use crate::transform::functions::Call;
use crate::transform::limits::TOP_ROWS;
use crate::transform::relation::{BLOCK_INDEX, OperatorInput, Origin, Relation, Rule, VID_INDEX};
use crate::transform::rows::{Rows, resolved};
use crate::transform::scope::Scope;
use crate::transform::source::ColumnsOf;
use crate::transform::syntax::{Direction, Limit, SyntaxNode, Term};
use crate::transform::types::Kind;

/// In `readers`, new columns take the place of each ROW_NUMBER and of what it is partitioned by.
pub fn number(
    operators: &Operators<'_>,
    mut rows: Rows,
    mut readers: Vec<&mut SyntaxNode>,
) -> Result<Rows> {
    loop {
        let nodes = readers.iter().flat_map(|reader| reader.all());
        let Some((call, order)) = { nodes }.find_map(|node| match &node.term {
            Term::RowNumber(order) => Some((node.clone(), order.clone())),
            _ => None,
        }) else {
            return Ok(rows);
        };
        let arguments = call.args.iter().map(|arg| rows.column(operators.sql, arg));
        let arguments = arguments.collect::<Result<Vec<_>>>()?;
        let (number, partition) = (rows.relation.width(), arguments.len() - order.len());
        for reader in &mut readers {
            reader.rewrite::<Error>(&mut |node| {
                let part = call.args[..partition]
                    .iter()
                    .position(|arg| arg == node && !node.is_literal());
                let column = (*node == call).then_some(number);
                Ok(column
                    .or(part.map(|part| arguments[part]))
                    .map(|it| resolved(it, node.at)))
            })?;
        }
        rows.relation = operator(operators, rows.relation, arguments, order, call.at)?;
        rows.scope.names.push(String::new());
    }
}

/// The relation's last columns are what it is ordered by, and are dropped.
pub fn limit(operators: &Operators<'_>, relation: Relation, limit: &Limit) -> Result<Relation> {
    let width = relation.width() - limit.order.len();
    let order = limit
        .order
        .iter()
        .map(|(_, direction)| *direction)
        .collect();
    let arguments = (width..relation.width()).collect();
    let ranked = operator(operators, relation, arguments, order, limit.at)?;
    let numbers = (limit.offset + 1, limit.offset + limit.count);
    keep(operators, ranked, numbers, width, limit.at)
}

/// Of the rows of sources that share a `key`, the one whose version is the newest.
pub fn newest(
    operators: &Operators<'_>,
    original: &Relation,
    key: &[usize],
    columns_of: ColumnsOf<'_>,
    at: Location,
) -> Result<Relation> {
    let (mut relation, width) = (original.clone(), original.width());
    for arm in &mut relation.arms {
        let Origin::Source(source) = arm.origin else {
            continue;
        };
        let field = |index, ty: Type, reads| {
            Expr::of_field(index, ty.into(), Facts::of_system_column(reads), at)
        };
        let blocks = field(
            BLOCK_INDEX,
            columns_of(source)?.columns[BLOCK_INDEX].ty,
            FIELD,
        );
        let call = Call {
            name: "",
            at,
            sql: operators.sql,
            slots: &mut arm.slots,
        };
        let block = call.strict(vec![blocks], Kind::Int8.one(), |args| {
            Ok(match args.get(0)? {
                Datum::Text(range) => BlockRange::parse(range)
                    .map(|it| i64::from(it.lower))
                    .into(),
                block => block.owned(),
            })
        })?;
        arm.columns
            .extend([block, field(VID_INDEX, Type::of(Scalar::Int8), VID)]);
    }
    let (arguments, order) = (
        [key, &[width, width + 1]].concat(),
        [Direction::DESCENDING; 2],
    );
    let ranked = operator(operators, relation, arguments, order.into(), at)?;
    Ok(Relation {
        names: original.names.clone(),
        ..keep(operators, ranked, (1, 1), width, at)?
    })
}

/// The rows whose numbers are in a range, and so many of their columns.
fn keep(
    operators: &Operators<'_>,
    relation: Relation,
    (first, last): (u32, u32),
    width: usize,
    at: Location,
) -> Result<Relation> {
    let number = resolved(relation.width() - 1, at);
    let [first, last] = [first, last].map(|it| SyntaxNode::leaf(Term::Number(it.to_string()), at));
    let mut rows = Rows {
        relation,
        scope: Scope::default(),
    };
    rows.filter(
        operators.sql,
        &SyntaxNode::call("BETWEEN", vec![number, first, last]),
    )?;
    rows.relation.arms[0].columns.truncate(width);
    Ok(rows.relation)
}

/// The `arguments` are the partition, then one for each direction.
fn operator(
    operators: &Operators<'_>,
    relation: Relation,
    mut arguments: Vec<usize>,
    mut order: Vec<Direction>,
    at: Location,
) -> Result<Relation> {
    let (mut parts, passed) = (Parts::default(), relation.width());
    let mut input = Keys::of(operators.plan, &relation, &mut parts);
    let partition = arguments[..arguments.len() - order.len()].to_vec();
    // Ties go by a key, or else by every column, so never by the order in which rows came.
    for column in input.unique_among(0..passed) {
        if !arguments.contains(&column) {
            arguments.push(column);
            order.push(Direction::default());
        }
    }

    let number = parts.next();
    let mut key = number;
    for column in partition {
        let part = parts.next();
        input.columns[column].1.determines |= part & KEY_PARTS;
        key |= part;
    }
    let facts = Facts {
        determines: number & KEY_PARTS,
        never_null: true,
        required: true,
        unsigned: true,
        is_row_number: true,
        ..Facts::reading(STATE | number)
    };
    input.columns.push((Kind::Int8.one(), facts));
    input.keys.push(key);

    let message = format!(
        "ROW_NUMBER needs a bound of at most {TOP_ROWS}, or one new row could renumber all the others"
    );
    let unbounded = (operators.sql.error(at, message))
        .remedy("select it AS n in a subquery or a transform, and read that WHERE n <= 10");
    let inputs = vec![OperatorInput {
        relation,
        arguments,
        passed,
    }];
    let rule = Rule::Rank { order, unbounded };
    operators.add((rule, inputs), input.columns, smallest(input.keys), at)
}
