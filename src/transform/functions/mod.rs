//! Every function and operator: what it takes, what it gives, and how it is worked out.

mod call;
mod cast;
mod convert;
mod encoding;
mod json;
mod list;
mod logic;
mod numeric;
mod pattern;
mod signature;
mod text;
mod time;
mod time_format;

pub use call::Call;
pub use cast::cast;
pub use convert::number;
pub use signature::Param;

use self::signature::Function;
use super::expr::Expr;
use crate::model::{Error, Result, nearest, printable};

fn all() -> impl Iterator<Item = (&'static str, &'static Function)> {
    let tables = [
        logic::TABLE,
        numeric::TABLE,
        text::TABLE,
        pattern::TABLE,
        encoding::TABLE,
        list::TABLE,
        time::TABLE,
        json::read::TABLE,
        json::write::TABLE,
    ];
    let functions = tables.into_iter().flatten();
    functions.flat_map(|function| function.names.split(", ").map(move |name| (name, function)))
}

fn find(name: &str) -> Result<&'static Function> {
    let found = all().find(|(known, _)| *known == name);
    found.map(|(_, function)| function).ok_or_else(|| {
        let words = all()
            .map(|(name, _)| name)
            .filter(|name| !name.contains(' '));
        Error::invalid(format!("there is no function {}", printable(name))).remedy(format!(
            "{}; docs/sql.md lists the functions",
            nearest(name, words)
        ))
    })
}

pub fn check_name(name: &str) -> Result<()> {
    find(name).map(drop)
}

pub fn bind(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    find(call.name)?.bind(call, args)
}
