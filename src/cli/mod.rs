//! The command line: one file per command.

mod ask;
mod create;
mod delete;
mod list;
mod log;
mod output;
mod preview;
mod progress;
mod reload;
mod run;
mod status;
mod validate;
mod verify;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::config::{Secret, Secrets};
use crate::model::{Error, ErrorKind, Result, printable};
use crate::pipeline::{self, Plan};
use crate::runtime::{Options, Pipeline};
use crate::source::catalog::{Catalog, Shards};
use crate::transform;

/// Change data capture for graph-node.
#[derive(Parser)]
#[command(
    version,
    after_help = "To begin: set GRAPHTAP_SOURCE to graph-node's Postgres URL, then run `graphtap create NAME`."
)]
struct Cli {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    log: log::Args,
    #[command(subcommand)]
    command: Command,
}

/// Where the source and the secrets are.
#[derive(Args)]
#[command(next_help_heading = "Source and secrets")]
struct Access {
    /// graph-node's Postgres
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "GRAPHTAP_SOURCE",
        hide_env_values = true
    )]
    source: Option<String>,
    /// graph-node's own TOML configuration, to reach all of its shards
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "GRAPHTAP_GRAPH_NODE_CONFIG"
    )]
    graph_node_config: Option<PathBuf>,
    /// A folder with one file per secret
    #[arg(long, global = true, value_name = "DIR", env = "GRAPHTAP_SECRETS_DIR")]
    secrets_dir: Option<PathBuf>,
    /// Where joins and aggregates keep their state, which is only a cache [default: the user's cache folder]
    #[arg(long, global = true, value_name = "DIR", env = "GRAPHTAP_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Show the subgraphs and pipelines, or one subgraph's entities
    List(list::Args),
    /// Write a pipeline file, by asking a few questions
    Create(create::Args),
    /// Show the columns and first rows of a pipeline's streams
    Preview(preview::Args),
    /// Check pipelines, and say what `run` would do
    Validate(validate::Args),
    /// Prepare the source, load what the sinks lack, then stream
    Run(run::Run),
    /// Show a pipeline's progress, lag and errors
    Status(status::Args),
    /// Compare the sinks with the source; --repair mends them
    Verify(verify::Verify),
    /// Load tables or topics again
    Reload(reload::Args),
    /// Undo what `run` did to the source; sinks keep their data
    Delete(delete::Args),
    /// Print the JSON Schema of pipeline files, for editors
    Schema,
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    async fn execute(self, access: &Access) -> Result<()> {
        match self {
            Self::List(args) => list::list(args, &access.catalog()?).await,
            Self::Create(args) => create::create(args, &access.catalog()?).await,
            Self::Preview(args) => preview::preview(args, access).await,
            Self::Validate(args) => validate::validate(args, access).await,
            Self::Run(run) => run.execute(access).await,
            Self::Status(args) => status::status(args, &access.catalog()?).await,
            Self::Verify(verify) => verify.execute(access).await,
            Self::Reload(args) => reload::reload(args, access).await,
            Self::Delete(args) => delete::delete(args, access).await,
            Self::Schema => output::print(&format!("{}\n", pipeline::json_schema().trim_end())),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "graphtap", &mut script);
                output::print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

impl Access {
    fn shards(&self) -> Result<Shards> {
        match (&self.graph_node_config, &self.source) {
            (Some(config), _) => Shards::from_config(config),
            (None, Some(url)) => Shards::single(&Secret::new(url)),
            (None, None) => Err(Error::invalid("no source is given").remedy(
                "pass --source URL, set GRAPHTAP_SOURCE, or pass --graph-node-config FILE",
            )),
        }
    }

    fn catalog(&self) -> Result<Catalog> {
        self.shards().map(Catalog::new)
    }

    /// For a command that runs the pipeline once, if nothing else runs it.
    fn pipeline_for_repairs(&self, file: &Path, chunk_rows: Option<i64>) -> Result<Arc<Pipeline>> {
        let options = Options {
            once: true,
            releases_wal: false,
            state_dir: self.state_dir(),
            chunk_rows,
            ..Options::default()
        };
        Pipeline::new(read_plan(file)?, self.shards()?, self.secrets(), options).map(Arc::new)
    }

    /// The same pipeline, which a repair may run without undoing what its last `run` was told.
    async fn as_last_run(&self, pipeline: Arc<Pipeline>) -> Result<Arc<Pipeline>> {
        let options = Options {
            unbounded_wal: pipeline.last_report().await?.unbounded_wal,
            ..pipeline.options.clone()
        };
        Pipeline::new(
            pipeline.plan.clone(),
            self.shards()?,
            self.secrets(),
            options,
        )
        .map(Arc::new)
    }

    fn state_dir(&self) -> Option<PathBuf> {
        (self.state_dir.clone()).or_else(|| Some(dirs::cache_dir()?.join("graphtap")))
    }

    fn secrets(&self) -> Secrets {
        Secrets {
            folder: self.secrets_dir.clone(),
        }
    }
}

fn read_plan(file: &Path) -> Result<Plan> {
    let plan = crate::pipeline::read(file)?;
    Error::all(transform::check_offline(&plan)).map_err(|error| error.at(file.display()))?;
    Ok(plan)
}

fn refuse_namesakes<'a>(plans: impl IntoIterator<Item = &'a Plan>) -> Result<()> {
    let mut seen = BTreeSet::new();
    match plans.into_iter().find(|plan| !seen.insert(&plan.name)) {
        Some(plan) => Err(Error::invalid(format!(
            "two files are both the pipeline `{}`",
            printable(&plan.name)
        ))
        .remedy("give each its own `name`")),
        None => Ok(()),
    }
}

/// A pipeline's name from its file, with the plan; or the word itself if there is no such file.
fn pipeline_named(word: &str) -> Result<(String, Option<Plan>)> {
    if !Path::new(word).exists() || Path::new(word).is_dir() {
        return Ok((word.into(), None));
    }
    crate::pipeline::read(Path::new(word)).map(|plan| (plan.name.clone(), Some(plan)))
}

fn unknown_pipeline(word: &str) -> Error {
    Error::invalid(format!(
        "`{}` is neither a file nor a pipeline in the source",
        printable(word)
    ))
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // clap shows the help by itself only while none of the variables is set.
        Err(error) if error.kind() == clap::error::ErrorKind::MissingSubcommand => {
            eprint!("{}", Cli::command().render_help());
            return ExitCode::from(2);
        }
        Err(error) if error.use_stderr() => {
            eprint!("{}", log::without_passwords(&error.to_string()));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    cli.log.start();

    let outcome = match tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        // An unoptimized build keeps copies of nested futures on the stack.
        .thread_stack_size(8 << 20)
        .build()
    {
        Ok(runtime) => {
            let outcome = runtime.block_on(cli.command.execute(&cli.access));
            // A call that blocks on a silent peer must not delay the exit.
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(Error::definite(format!("cannot start threads: {error}"))),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            cli.log.report(&error);
            ExitCode::from(if error.kind == ErrorKind::Invalid {
                2
            } else {
                1
            })
        }
    }
}
