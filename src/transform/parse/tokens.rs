//! A piece of SQL as tokens: runs sqlparser over them, and finds the places that errors point at.

use std::cell::Cell;
use std::fmt::Display;

use sqlparser::ast::{Ident, ObjectName, ObjectNamePart, Spanned, TableAlias};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::dialect::Flink;
use crate::model::{Error, Result};
use crate::transform::limits::{DEPTH, NESTING, TOKENS};
use crate::transform::sql::Sql;
use crate::transform::syntax::Name;

pub const IN_THE_SINK: &str = "deliver the rows, and do this in a view in the sink";

pub const KEEP_THE_FIRST: &str =
    "number the rows with ROW_NUMBER() OVER (PARTITION BY … ORDER BY …), and keep the first";

pub const UNNEST_FORM: &str =
    "write FROM stream CROSS JOIN UNNEST(array) WITH ORDINALITY AS u (item, n)";

pub struct Tokens<'a> {
    pub sql: &'a Sql,
    /// Without spaces and comments.
    tokens: Vec<TokenWithSpan>,
    /// The SELECT being read.
    pub select: Cell<Location>,
}

/// A bare word in upper case, or a symbol.
fn spelling(token: &TokenWithSpan) -> String {
    token.token.to_string().to_uppercase()
}

impl<'a> Tokens<'a> {
    pub fn new(sql: &'a Sql) -> Result<Self> {
        let tokens = Tokenizer::new(&Flink, &sql.text).tokenize_with_location();
        let mut tokens = tokens.map_err(|error| sql.error(error.location, error.message))?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        while tokens
            .pop_if(|token| token.token == Token::SemiColon)
            .is_some()
        {}
        if let Some(token) = tokens.get(TOKENS) {
            let message = format!("the SQL has more than {TOKENS} words, literals and symbols");
            return Err(sql.error(token.span.start, message));
        }
        // sqlparser does not know TIMESTAMP WITH LOCAL TIME ZONE; all times are in UTC anyway.
        tokens.dedup_by(|token, before| spelling(before) == "WITH" && spelling(token) == "LOCAL");
        let reader = Self {
            sql,
            tokens,
            select: Cell::new(Location::new(1, 1)),
        };
        reader.screen()?;
        Ok(reader)
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    pub fn words(&self) -> Vec<String> {
        Vec::from_iter(self.tokens.iter().map(|token| token.token.to_string()))
    }

    /// Refuses by name what the words alone give away, since sqlparser cannot read all of Flink's
    /// ways to write it.
    fn screen(&self) -> Result<()> {
        let words: Vec<String> = self.tokens.iter().map(spelling).collect();
        let word = |index: usize| words.get(index).map_or("", String::as_str);
        let mut open = 0usize;
        for (index, token) in self.tokens.iter().enumerate() {
            let at = token.span.start;
            let name: String = match (word(index.wrapping_sub(1)), word(index), word(index + 1)) {
                (_, "(" | "[", _) => {
                    open += 1;
                    if open > NESTING {
                        return Err(self
                            .sql
                            .error(at, format!("brackets nest more than {NESTING} deep")));
                    }
                    continue;
                }
                (_, ")" | "]", _) => {
                    open = open.saturating_sub(1);
                    continue;
                }
                ("CROSS", "JOIN", "UNNEST") | ("," | "JOIN", "UNNEST", "(") => continue,
                (_, "JOIN", "UNNEST") | (_, "UNNEST", "(") => {
                    return Err(self.refuse_unnest(at));
                }
                (_, name @ "MATCH_RECOGNIZE", _) | (_, name @ ("ROLLUP" | "CUBE"), "(") => {
                    name.into()
                }
                (_, "GROUPING", "SETS") => "GROUPING SETS".into(),
                ("FOR", "SYSTEM_TIME", _) => {
                    let error = self.refuse(at, "FOR SYSTEM_TIME AS OF");
                    return Err(
                        error.remedy("drop it: a join follows the latest state of both sides")
                    );
                }
                ("," | "SELECT", "FROM", _) => {
                    let error = self.sql.error(at, "expected a column, found: FROM");
                    return Err(error.remedy(
                        "drop a comma before FROM, or write a column of that name as `from`",
                    ));
                }
                (_, name @ ("TUMBLE" | "HOP" | "CUMULATE" | "SESSION"), "(") => {
                    let error = self.refuse(at, &format!("a window ({name})"));
                    return Err(
                        error.remedy("group by the time itself, as in GROUP BY FLOOR(time TO DAY)")
                    );
                }
                _ => continue,
            };
            return Err(self.refuse(at, &name).remedy(IN_THE_SINK));
        }
        Ok(())
    }

    pub fn parse<T>(&self, read: fn(&mut Parser<'static>) -> Result<T, ParserError>) -> Result<T> {
        let mut parser = Parser::new(&Flink)
            .with_recursion_limit(DEPTH + 3 * NESTING)
            .with_tokens_with_locations(self.tokens.clone());
        let tree = read(&mut parser).map_err(|error| self.syntax_error(&error, &parser))?;
        match parser.peek_token() {
            TokenWithSpan {
                token: Token::EOF, ..
            } => Ok(tree),
            TokenWithSpan { token, span } => {
                let error = self.sql.error(
                    span.start,
                    format!("expected the end of the SQL, found: {token}"),
                );
                Err(error.remedy(
                    "write one SELECT, and put a name with unusual characters in backticks",
                ))
            }
        }
    }

    fn syntax_error(&self, error: &ParserError, parser: &Parser<'_>) -> Error {
        let (ParserError::ParserError(message) | ParserError::TokenizerError(message)) = error
        else {
            return self.too_deep(parser.get_current_token().span.start);
        };
        // The place comes only as the end of the message.
        let placed = message
            .rsplit_once(" at Line: ")
            .and_then(|(message, place)| {
                let (line, column) = place.split_once(", Column: ")?;
                Some((
                    message,
                    Location::new(line.parse().ok()?, column.parse().ok()?),
                ))
            });
        let end = self
            .tokens
            .last()
            .map_or(Location::new(1, 1), |token| token.span.end);
        let (message, at) = placed.unwrap_or((message, end));
        self.sql
            .error(at, message.replacen("Expected:", "expected", 1))
            .remedy("put text in single quotes, and a column named like a keyword in backticks")
    }

    pub fn refuse(&self, at: Location, name: &str) -> Error {
        self.sql.error(at, format!("{name} is not supported"))
    }

    pub fn refuse_unnest(&self, at: Location) -> Error {
        self.refuse(at, "this use of UNNEST").remedy(UNNEST_FORM)
    }

    pub fn column_name(&self, name: &Ident) -> Result<String> {
        if name.value.is_empty() || name.value.contains(char::is_control) {
            let message = "a column's name is empty or has a control character";
            return Err(self.sql.error(name.span.start, message));
        }
        Ok(name.value.clone())
    }

    pub fn alias(&self, alias: &TableAlias) -> Result<String> {
        if let Some(column) = alias.columns.first() {
            let at = column.name.span.start;
            let error = self.refuse(at, "a list of column names after an alias");
            return Err(error.remedy("name the columns with AS inside the select"));
        }
        Ok(alias.name.value.clone())
    }

    pub fn too_deep(&self, at: Location) -> Error {
        self.sql
            .error(at, format!("operations nest more than {DEPTH} deep"))
    }

    /// Where a part of the tree starts, or for a huge one its SELECT: sqlparser finds a span by
    /// recursion with large frames, and a long chain of operators is as deep as it is long.
    pub fn start(&self, part: &(impl Spanned + Display)) -> Location {
        let span = (part.to_string().len() < 2000).then(|| part.span());
        let start = span.map(|span| span.start).filter(|start| start.line > 0);
        start.unwrap_or(self.select.get())
    }

    /// Where `keyword` next stands, for the clauses whose place sqlparser does not keep.
    pub fn find(&self, keyword: Keyword, from: Location) -> Location {
        let later = self
            .tokens
            .iter()
            .skip_while(|token| token.span.start < from);
        later
            .filter(|token| matches!(&token.token, Token::Word(word) if word.keyword == keyword))
            .map(|token| token.span.start)
            .next()
            .unwrap_or(from)
    }
}

pub fn dotted(name: &ObjectName) -> Name {
    let parts = name.0.iter().filter_map(ObjectNamePart::as_ident);
    Name {
        text: parts
            .map(|part| part.value.as_str())
            .collect::<Vec<_>>()
            .join("."),
        at: name.span().start,
    }
}
