//! Logs and errors, which go to standard error.

use std::borrow::Cow;
use std::fmt;
use std::io::IsTerminal;
use std::path::Path;

use clap::ValueEnum;
use regex::Regex;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

use super::progress::LogWriter;
use crate::model::{Error, printable};

#[derive(Debug, clap::Args)]
#[group(id = "log")]
#[command(next_help_heading = "Logs")]
pub struct Args {
    /// How log lines are written
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "GRAPHTAP_LOG_FORMAT",
        default_value = "text"
    )]
    log_format: Format,
    /// Log details too
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Args {
    pub fn start(&self) {
        let lines = tracing_subscriber::fmt::layer()
            .with_target(false)
            .with_writer(|| LogWriter);
        let lines = match self.log_format {
            Format::Text => lines
                .with_timer(to_the_second as fn(&mut Writer<'_>) -> fmt::Result)
                .with_ansi(std::io::stderr().is_terminal())
                .boxed(),
            Format::Json => lines
                .json()
                .flatten_event(true)
                .with_span_list(false)
                .boxed(),
        };
        // Libraries stay silent: their lines may hold what graphtap keeps secret.
        let level = if self.verbose {
            Level::DEBUG
        } else {
            Level::INFO
        };
        let ours = Targets::new().with_target("graphtap", level);
        tracing_subscriber::registry().with(lines).with(ours).init();
    }

    /// The error that ends the program.
    pub fn report(&self, error: &Error) {
        match self.log_format {
            Format::Text => {
                let message = without_passwords(&error.message).into();
                eprintln!(
                    "error: {}",
                    Error {
                        message,
                        ..error.clone()
                    }
                );
            }
            Format::Json => report_in_log(error),
        }
    }
}

/// The fraction is left to JSON logs, so that a line fits a terminal.
fn to_the_second(line: &mut Writer<'_>) -> fmt::Result {
    let now = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
    write!(line, "{now}")
}

pub fn report_in_log(error: &Error) {
    let help = error.remedy.as_deref();
    tracing::error!(help, "{}", without_passwords(&error.message));
}

/// A path as it may be shown.
pub fn shown(file: &Path) -> String {
    printable(&without_passwords(&file.to_string_lossy()))
}

/// A URL typed where a file or a name belongs comes back in the complaint about it.
pub fn without_passwords(text: &str) -> Cow<'_, str> {
    match Regex::new(r"(://[^\s:/]*:)\S+@") {
        Ok(password) => password.replace_all(text, "$1***@"),
        Err(_) => text.into(),
    }
}
