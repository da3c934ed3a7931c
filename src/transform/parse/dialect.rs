//! Flink's spelling, as sqlparser needs to know it.

use sqlparser::ast::Expr;
use sqlparser::dialect::Dialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};

use super::json;

#[derive(Debug)]
pub struct Flink;

impl Dialect for Flink {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$'
    }

    /// A fault inside one of these is reported, rather than the word being tried as a name.
    fn is_reserved_for_identifier(&self, word: Keyword) -> bool {
        use Keyword::{CASE, CAST, NOT, TRIM, TRY_CAST};
        matches!(word, NOT | CASE | CAST | TRY_CAST | TRIM)
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        json::call(parser)
    }

    fn require_interval_qualifier(&self) -> bool {
        true
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_window_function_null_treatment_arg(&self) -> bool {
        true
    }

    fn supports_unicode_string_literal(&self) -> bool {
        true
    }
}
