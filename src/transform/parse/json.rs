//! Flink's JSON functions, whose clauses sqlparser does not read. Each becomes a plain call, with
//! every clause as an argument.

use sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList, FunctionArguments, Ident,
    Value,
};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Span, Token};

type Parsed<T> = Result<T, ParserError>;

/// `None` unless such a call comes next.
pub fn call(parser: &mut Parser<'_>) -> Option<Parsed<Expr>> {
    let first = parser.peek_token_ref();
    let (Token::Word(word), Token::LParen) = (&first.token, &parser.peek_nth_token_ref(1).token)
    else {
        return None;
    };
    let (name, span) = (word.value.to_uppercase(), first.span);
    let mut reader = CallReader { parser, span };
    let arguments = match name.as_str() {
        "JSON" => CallReader::text,
        "JSON_OBJECT" => CallReader::object,
        "JSON_ARRAY" => CallReader::array,
        "JSON_VALUE" => CallReader::value,
        "JSON_QUERY" => CallReader::query,
        "JSON_EXISTS" => CallReader::exists,
        _ => return None,
    };
    reader.parser.advance_token();
    reader.parser.advance_token();
    Some(arguments(&mut reader).and_then(|args| {
        reader.parser.expect_token(&Token::RParen)?;
        Ok(reader.function(&name, args))
    }))
}

struct CallReader<'a, 'p> {
    parser: &'a mut Parser<'p>,
    /// Of the function's name.
    span: Span,
}

const ON_NULL: [&str; 2] = ["NULL ON NULL", "ABSENT ON NULL"];

impl CallReader<'_, '_> {
    fn text(&mut self) -> Parsed<Vec<Expr>> {
        Ok(vec![self.parser.parse_expr()?])
    }

    /// What to do with NULL, then each key and its value as JSON.
    fn object(&mut self) -> Parsed<Vec<Expr>> {
        self.members(ON_NULL[0], |reader| {
            reader.take("KEY");
            let key = reader.parser.parse_prefix()?;
            if !reader.take("VALUE") && !reader.parser.consume_token(&Token::Colon) {
                return reader.expected("VALUE after the key");
            }
            Ok(vec![key, reader.member()?])
        })
    }

    /// What to do with NULL, then each value as JSON.
    fn array(&mut self) -> Parsed<Vec<Expr>> {
        self.members(ON_NULL[1], |reader| Ok(vec![reader.member()?]))
    }

    fn members(
        &mut self,
        on_null: &str,
        read: fn(&mut Self) -> Parsed<Vec<Expr>>,
    ) -> Parsed<Vec<Expr>> {
        let mut args = Vec::new();
        let mut more = !ON_NULL.iter().chain(&[")"]).any(|end| self.sees(end));
        while more {
            args.extend(read(self)?);
            more = self.parser.consume_token(&Token::Comma);
        }
        let on_null = self.choose(&ON_NULL).unwrap_or(on_null);
        args.insert(0, self.word(on_null));
        Ok(args)
    }

    /// What is built right here is nested as it is. Any other text is a string.
    fn member(&mut self) -> Parsed<Expr> {
        let value = self.parser.parse_expr()?;
        let mut inner = &value;
        while let Expr::Nested(nested) = inner {
            inner = nested;
        }
        let builders = ["JSON", "JSON_OBJECT", "JSON_ARRAY"];
        Ok(match inner {
            Expr::Function(call) if builders.contains(&call.name.to_string().as_str()) => value,
            _ => self.function("JSON_STRING", vec![value]),
        })
    }

    /// The text, the path, the type, then a choice and a default for `EMPTY` and for `ERROR`.
    fn value(&mut self) -> Parsed<Vec<Expr>> {
        let mut args = self.text_and_path()?;
        args.push(self.returning()?);
        let null = Expr::Value(Value::Null.with_span(self.span));
        let unless_given = vec![self.word("DEFAULT"), null.clone()];
        args.extend(self.fallbacks(unless_given, |reader| {
            let (choice, default) = match reader.choose(&["NULL", "ERROR", "DEFAULT"]) {
                None => return Ok(None),
                Some("DEFAULT") => ("DEFAULT", reader.parser.parse_expr()?),
                Some("NULL") => ("DEFAULT", null.clone()),
                Some(choice) => (choice, null.clone()),
            };
            Ok(Some(vec![reader.word(choice), default]))
        })?);
        Ok(args)
    }

    /// The text, the path, the type, the wrapper, then a choice for `EMPTY` and for `ERROR`.
    fn query(&mut self) -> Parsed<Vec<Expr>> {
        let mut args = self.text_and_path()?;
        args.push(self.returning()?);
        let wrappers = ["WITHOUT", "WITH CONDITIONAL", "WITH UNCONDITIONAL", "WITH"];
        let wrapper = self.choose(&wrappers);
        if wrapper.is_some() && self.choose(&["ARRAY WRAPPER", "WRAPPER"]).is_none() {
            return self.expected("WRAPPER");
        }
        args.push(self.word(wrapper.unwrap_or("WITHOUT")));
        args.extend(self.fallbacks(vec![self.word("NULL")], |reader| {
            let choice = reader.choose(&["NULL", "ERROR", "EMPTY ARRAY", "EMPTY OBJECT"]);
            Ok(choice.map(|choice| vec![reader.word(choice)]))
        })?);
        Ok(args)
    }

    /// The text, the path, and a choice for `ERROR`.
    fn exists(&mut self) -> Parsed<Vec<Expr>> {
        let mut args = self.text_and_path()?;
        let choice = self.choose(&["TRUE", "FALSE", "UNKNOWN", "ERROR"]);
        if choice.is_some() && !self.take("ON ERROR") {
            return self.expected("ON ERROR");
        }
        args.push(self.word(choice.unwrap_or("FALSE")));
        Ok(args)
    }

    fn text_and_path(&mut self) -> Parsed<Vec<Expr>> {
        let text = self.parser.parse_expr()?;
        self.parser.expect_token(&Token::Comma)?;
        Ok(vec![text, self.parser.parse_expr()?])
    }

    fn returning(&mut self) -> Parsed<Expr> {
        if !self.take("RETURNING") {
            return Ok(self.word("STRING"));
        }
        let span = self.parser.peek_token_ref().span;
        let name = self.parser.parse_data_type()?.to_string().to_uppercase();
        Ok(Expr::Value(Value::SingleQuotedString(name).with_span(span)))
    }

    /// The clauses `ON EMPTY` and `ON ERROR`, which may come in either order.
    fn fallbacks(
        &mut self,
        unless_given: Vec<Expr>,
        read: impl Fn(&mut Self) -> Parsed<Option<Vec<Expr>>>,
    ) -> Parsed<Vec<Expr>> {
        let mut given = [None, None];
        while let Some(choice) = read(self)? {
            let open = ["ON EMPTY", "ON ERROR"].into_iter().zip(&mut given);
            let mut open = open.filter(|(_, given)| given.is_none());
            match open.find(|(clause, _)| self.take(clause)) {
                Some((_, given)) => *given = Some(choice),
                None => return self.expected("ON EMPTY or ON ERROR, each at most once"),
            }
        }
        let chosen = given.map(|choice| choice.unwrap_or_else(|| unless_given.clone()));
        Ok(chosen.concat())
    }

    fn sees(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(index, word)| {
            let token = &self.parser.peek_nth_token_ref(index).token;
            token.to_string().eq_ignore_ascii_case(word)
        })
    }

    fn take(&mut self, words: &str) -> bool {
        let found = self.sees(words);
        if found {
            words.split(' ').for_each(|_| self.parser.advance_token());
        }
        found
    }

    fn choose(&mut self, choices: &[&'static str]) -> Option<&'static str> {
        choices.iter().copied().find(|words| self.take(words))
    }

    fn expected<T>(&self, what: &str) -> Parsed<T> {
        self.parser.expected_ref(what, self.parser.peek_token_ref())
    }

    fn word(&self, word: &str) -> Expr {
        Expr::Value(Value::SingleQuotedString(word.into()).with_span(self.span))
    }

    fn function(&self, name: &str, args: Vec<Expr>) -> Expr {
        let args = args.into_iter().map(FunctionArgExpr::Expr);
        Expr::Function(Function {
            name: vec![Ident::with_span(self.span, name)].into(),
            uses_odbc_syntax: false,
            parameters: FunctionArguments::None,
            args: FunctionArguments::List(FunctionArgumentList {
                duplicate_treatment: None,
                args: args.map(FunctionArg::Unnamed).collect(),
                clauses: Vec::new(),
            }),
            within_group: Vec::new(),
            filter: None,
            null_treatment: None,
            over: None,
        })
    }
}
