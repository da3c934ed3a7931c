//! `graphtap preview`: a stream's columns and first rows. It only reads, and only from the source.

mod sample;
mod text;

use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;

use self::sample::Sample;
use super::{Access, output, read_plan};
use crate::model::{Error, Result, nearest, printable};
use crate::pipeline::{Entities, Plan};
use crate::plan::{Binding, Deployments, FeedMapping, ResultRows, bind};
use crate::sink::encoding::Encoding;
use crate::sink::json::{JsonEncoder, add_member};
use crate::sink::{Feed, blackhole, inert};
use crate::source::catalog::Catalog;
use crate::source::{PostgresSource, SourceOptions};
use crate::transform::sources_of;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A pipeline file
    file: PathBuf,
    /// One of its sources or transforms [default: all]
    stream: Option<String>,
    /// The most rows to show of each stream
    #[arg(long, value_name = "ROWS", default_value_t = 10)]
    limit: usize,
    /// How long to search each stream from its start
    #[arg(long, value_name = "DURATION", default_value = "300ms", value_parser = humantime::parse_duration)]
    patience: Duration,
    /// Print one row per line, as JSON
    #[arg(long)]
    json: bool,
}

struct Preview {
    args: Args,
    plan: Plan,
    catalog: Catalog,
    source: PostgresSource,
    state_dir: Option<PathBuf>,
}

pub async fn preview(args: Args, access: &Access) -> Result<()> {
    let plan = read_plan(&args.file)?;
    let streams = chosen_streams(&plan, args.stream.as_deref())?;
    let catalog = access.catalog()?;
    catalog.check().await?;
    let preview = Preview {
        source: PostgresSource::new(&plan.name, catalog.shards(), SourceOptions::default()),
        state_dir: access.state_dir(),
        args,
        plan,
        catalog,
    };
    let mut problems = Vec::new();
    for stream in &streams {
        match preview.show(stream, streams.len() > 1).await {
            Ok(true) => {}
            Ok(false) => break,
            Err(error) if problems.contains(&error) => {}
            Err(error) => problems.push(error),
        }
    }
    Error::all(problems)
}

fn chosen_streams(plan: &Plan, wanted: Option<&str>) -> Result<Vec<String>> {
    let sources = plan.sources.iter().map(|source| source.name.clone());
    let transforms = plan.transforms.iter().map(|own| own.name.clone());
    let all = Vec::from_iter(sources.chain(transforms));
    match wanted {
        None => Ok(all),
        Some(name) if all.iter().any(|known| known == name) => Ok(vec![name.into()]),
        Some(name) => Err(Error::invalid(format!(
            "the file has no source or transform `{}`",
            printable(name)
        ))
        .remedy(nearest(name, all))),
    }
}

impl Preview {
    /// False once the reader has had enough.
    async fn show(&self, stream: &str, among_others: bool) -> Result<bool> {
        let (mut deployments, mut by_entity) = (Deployments::new(), false);
        let sources = sources_of(&self.plan, stream)?.into_iter();
        for source in sources.filter_map(|index| self.plan.sources.get(index)) {
            by_entity |= !matches!(source.entities, Entities::One(_));
            for subgraph in &source.subgraphs {
                let now = self.catalog.resolve(subgraph).await?;
                deployments.insert(subgraph.label().into(), now.current);
            }
        }
        let bindings = bind(&self.plan, &[blackhole("preview", stream)], &deployments)?;
        let mut parts: IndexMap<String, Vec<(&Binding, &FeedMapping)>> = IndexMap::new();
        for binding in &bindings {
            for mapping in binding.mappings.iter().filter(|it| !it.feed.is_input()) {
                let title = match by_entity {
                    true => format!("{stream}/{}", mapping.feed.entity),
                    false => stream.into(),
                };
                parts.entry(title).or_default().push((binding, mapping));
            }
        }
        parts.sort_keys();
        let transforms = &self.plan.transforms;
        if transforms
            .iter()
            .any(|own| own.name == stream && own.handler.is_some())
        {
            let name = printable(stream);
            tracing::warn!("{name}: a preview calls no handler, so these are the rows before any");
        }
        for (title, feeds) in &parts {
            let (
                feed,
                Args {
                    limit, patience, ..
                },
            ) = (&feeds[0].1.feed, &self.args);
            let sample = match ResultRows::new(feeds[0].1, self.state_dir.as_deref())? {
                Some(rows) => {
                    let inputs = ResultRows::inputs(&bindings, feeds[0].1);
                    Sample::of_result(&self.source, rows, &inputs, *limit).await
                }
                None => Sample::read(&self.source, feeds, *limit, *patience).await,
            };
            if !self.args.json {
                // The columns help most when the rows cannot be made.
                if !output::offer(&text::describe(title, &feed.shape, sample.as_ref().ok())?)? {
                    return Ok(false);
                }
            }
            let sample = sample?;
            if self.args.json {
                let label = (among_others || by_entity).then_some(&**title);
                if !output::offer(&json_lines(feed, &sample, label)?)? {
                    return Ok(false);
                }
            }
            if let Some(reason) = sample.cut_short {
                tracing::warn!("{}: {reason}", printable(title));
            }
        }
        Ok(true)
    }
}

fn json_lines(feed: &Feed, sample: &Sample, stream: Option<&str>) -> Result<String> {
    let (encoder, mut lines) = (
        JsonEncoder::new(feed, Encoding::new(None, None), false),
        Vec::new(),
    );
    for row in &sample.rows {
        encoder.encode_row(row, &mut lines)?;
        if let Some(stream) = stream {
            add_member(&mut lines, "_gs_stream", stream);
        }
        lines.push(b'\n');
    }
    Ok(inert(&String::from_utf8_lossy(&lines)).into())
}
