//! `graphtap reload`: loads some of a pipeline's targets again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{Access, output, progress};
use crate::model::Result;
use crate::verify::{Reloader, Targets};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A pipeline file
    file: PathBuf,
    /// A table as SCHEMA.TABLE, a topic, a path or a sink's name [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
}

pub async fn reload(args: Args, access: &Access) -> Result<()> {
    let pipeline = access.pipeline_for_repairs(&args.file, None)?;
    let pipeline = access.as_last_run(pipeline).await?;
    let (reloader, targets) = (Reloader(&pipeline), Targets(args.targets));
    let pipelines = std::slice::from_ref(&pipeline);
    let feeds = progress::show_while(pipelines, reloader.reload(&targets)).await?;
    let mut by_sink: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for feed in &feeds {
        by_sink.entry(&feed.sink).or_default().insert(&feed.target);
    }
    let line = |(sink, targets): (&str, BTreeSet<&str>)| {
        let targets = output::some_of(&Vec::from_iter(targets), 3);
        output::wrap("", &format!("Reloaded {targets} in the sink {sink}."))
    };
    output::print(&by_sink.into_iter().map(line).collect::<String>())
}
