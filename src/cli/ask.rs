//! Questions at a terminal. Each stands in for a flag, which a script must pass unless the question
//! has a default.

use std::fmt::Display;
use std::io::{self, IsTerminal};

use inquire::validator::Validation;
use inquire::{Confirm, InquireError, MultiSelect, Select, Text, min_length};

use crate::model::{Error, Result, printable};

const PAGE: usize = 12;

pub struct Question<'a> {
    pub text: &'a str,
    pub flag: &'a str,
}

pub fn interactive() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

impl Question<'_> {
    pub fn one_of<T>(&self, options: impl IntoIterator<Item = (impl Display, T)>) -> Result<T> {
        self.need_terminal()?;
        let select = Select::new(self.text, choices(options)).with_page_size(PAGE);
        select.prompt().map(|choice| choice.value).map_err(stopped)
    }

    pub fn several_of<T>(
        &self,
        options: impl IntoIterator<Item = (impl Display, T)>,
    ) -> Result<Vec<T>> {
        self.need_terminal()?;
        let chosen = MultiSelect::new(self.text, choices(options))
            .with_page_size(PAGE)
            .with_validator(min_length!(1, "Choose at least one, with the space bar"))
            .prompt();
        Ok(chosen
            .map_err(stopped)?
            .into_iter()
            .map(|choice| choice.value)
            .collect())
    }

    /// The flag's value, else a typed line, else the default. `check` says what is wrong with one,
    /// without repeating it: it may be a secret pasted in the wrong place.
    pub fn line(
        &self,
        given: Option<String>,
        default: Option<&str>,
        check: fn(&str) -> Result<(), &'static str>,
    ) -> Result<String> {
        let fallback = default.filter(|_| !interactive()).map(str::to_owned);
        if let Some(value) = given.or(fallback) {
            return match check(&value) {
                Ok(()) => Ok(value),
                Err(fault) => Err(Error::invalid(fault).at(self.flag)),
            };
        }
        self.need_terminal()?;
        let mut prompt = Text::new(self.text).with_validator(move |typed: &str| {
            Ok(check(typed.trim()).map_or_else(
                |fault| Validation::Invalid(fault.into()),
                |()| Validation::Valid,
            ))
        });
        prompt.default = default;
        prompt
            .prompt()
            .map(|typed| typed.trim().to_owned())
            .map_err(stopped)
    }

    pub fn agrees(&self) -> Result<bool> {
        self.need_terminal()?;
        let question = Confirm::new(self.text).with_default(false);
        question.prompt().map_err(stopped)
    }

    /// Succeeds only on a yes.
    pub fn confirm(&self) -> Result<()> {
        match self.agrees()? {
            true => Ok(()),
            false => Err(stopped(InquireError::OperationCanceled)),
        }
    }

    fn need_terminal(&self) -> Result<()> {
        if interactive() {
            return Ok(());
        }
        Err(
            Error::invalid(format!("there is no terminal to ask: {}", self.text))
                .remedy(format!("pass {}", self.flag)),
        )
    }
}

struct Choice<T> {
    label: String,
    value: T,
}

impl<T> Display for Choice<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.label)
    }
}

fn choices<T>(options: impl IntoIterator<Item = (impl Display, T)>) -> Vec<Choice<T>> {
    let choice = |(label, value): (_, T)| Choice {
        label: printable(&ToString::to_string(&label)),
        value,
    };
    options.into_iter().map(choice).collect()
}

fn stopped(error: InquireError) -> Error {
    match error {
        InquireError::OperationCanceled | InquireError::OperationInterrupted => {
            Error::definite("cancelled")
        }
        other => Error::definite(format!("the terminal failed: {other}")),
    }
}
