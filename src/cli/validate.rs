//! `graphtap validate`: every problem at once, and what `run` would do. It changes nothing.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use super::output::{self, count, table};
use super::{Access, log, read_plan};
use crate::engine::{Action, Forecast};
use crate::model::{Error, Result, printable};
use crate::pipeline::Plan;
use crate::plan::{Binding, BoundPlan};
use crate::runtime::{Adoption, Options, Pipeline, Preflight};
use crate::sink::blackhole;
use crate::source::setup_sql;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A pipeline file
    file: PathBuf,
    /// Check the file alone, with no source and no secrets
    #[arg(long)]
    offline: bool,
    /// Print the SQL with which an administrator lets graphtap's role run pipelines
    #[arg(long, conflicts_with = "json")]
    print_sql: bool,
    /// The role for --print-sql [default: the one in the source's URL]
    #[arg(long, requires = "print_sql")]
    role: Option<String>,
    /// Judge the sinks as `run --adopt` would
    #[arg(long)]
    adopt: bool,
    /// Judge the source as `run --unbounded-wal` would
    #[arg(long)]
    unbounded_wal: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Validation {
    pipeline: Option<String>,
    valid: bool,
    problems: Vec<Problem>,
    advice: Vec<String>,
    subgraphs: Vec<Subgraph>,
    shards: Vec<Capacity>,
    steps: Vec<Step>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    adoptions: Vec<Adoption>,
}

#[derive(Serialize)]
struct Problem {
    message: String,
    remedy: Option<String>,
}

#[derive(Serialize)]
struct Subgraph {
    subgraph: String,
    deployment: String,
    network: String,
    shard: String,
    schema: String,
    pending_deployment: Option<String>,
}

#[derive(Serialize)]
struct Capacity {
    shard: String,
    role: String,
    has_slot: bool,
    free_slots: i64,
    free_senders: i64,
    guarded: bool,
}

/// What `run` would do with one subgraph's rows in one table, topic or path.
#[derive(Serialize)]
struct Step {
    target: String,
    subgraph: String,
    /// `load`, `reload`, `resume`, `remove` or `leave`.
    action: &'static str,
    detail: String,
}

pub async fn validate(args: Args, access: &Access) -> Result<()> {
    if args.print_sql {
        read_plan(&args.file)?;
        return print_sql(args.role, access).await;
    }
    let mut validation = Validation::default();
    let mut problems = Vec::new();
    if let Err(error) = validation.examine(&args, access, &mut problems).await {
        problems.push(error);
    }
    validation.valid = problems.is_empty();
    let problem = |error: &Error| Problem {
        message: log::without_passwords(&error.message).into(),
        remedy: error.remedy.clone(),
    };
    validation.problems = problems.iter().map(problem).collect();
    output::print(&if args.json {
        output::json(&validation)?
    } else {
        validation.to_text(args.offline)
    })?;
    Error::all(problems)
}

async fn print_sql(role: Option<String>, access: &Access) -> Result<()> {
    let shards = access.shards();
    let role = match role {
        Some(role) => role,
        None => shards.clone()?.primary().database().user().into(),
    };
    output::print(&setup_sql(&role, shards.ok().as_ref()).await)
}

impl Validation {
    async fn examine(
        &mut self,
        args: &Args,
        access: &Access,
        problems: &mut Vec<Error>,
    ) -> Result<()> {
        let mut plan = read_plan(&args.file)?;
        self.pipeline = Some(plan.name.clone());
        self.advice = plan.notes.clone();
        if args.offline {
            return Ok(());
        }
        problems.extend(set_aside_sinks_without_secrets(&mut plan, access));
        let options = Options {
            adopt: args.adopt,
            unbounded_wal: args.unbounded_wal,
            ..Options::default()
        };
        let pipeline = Pipeline::new(plan, access.shards()?, access.secrets(), options)?;
        let preflight = Preflight::run(&pipeline).await?;
        problems.extend(preflight.all_problems());
        self.describe(&preflight);
        if !preflight.problems.is_empty() {
            return Ok(());
        }
        let shows_steps = problems.is_empty();
        for forecast in preflight.forecasts(&pipeline).await? {
            let losses = forecast.losses().into_iter();
            problems.extend(losses.map(|loss| loss.to_error().in_sink(&forecast.name)));
            self.adoptions.extend(forecast.adoptions);
            if shows_steps {
                self.add_steps(&pipeline, &forecast.plan, forecast.engine)
                    .await?;
            }
        }
        Ok(())
    }

    fn describe(&mut self, preflight: &Preflight) {
        self.subgraphs
            .extend(preflight.resolution.iter().map(|(label, now)| Subgraph {
                subgraph: label.clone(),
                deployment: now.current.key.hash.clone(),
                network: now.current.key.network.clone(),
                shard: now.current.key.shard.clone(),
                schema: now.current.schema.clone(),
                pending_deployment: now.pending.as_ref().map(|pending| pending.key.hash.clone()),
            }));
        for (shard, findings) in &preflight.shards {
            self.advice.extend(findings.advice.iter().cloned());
            if !findings.guarded {
                self.advice.push(format!(
                    "the shard {shard} has no guard, so each prune rebuild will cost a catch-up or a reload; \
                     --print-sql gives a superuser the SQL"
                ));
            }
            if findings.free_senders <= 0 {
                self.advice.push(format!(
                    "the shard {shard} has no free WAL sender, so a pipeline that starts now will wait; raise max_wal_senders"
                ));
            }
            self.shards.push(Capacity {
                shard: shard.clone(),
                role: findings.role.clone(),
                has_slot: findings.has_slot,
                free_slots: findings.free_slots,
                free_senders: findings.free_senders,
                guarded: findings.guarded,
            });
        }
    }

    async fn add_steps(
        &mut self,
        pipeline: &Pipeline,
        plan: &BoundPlan,
        forecast: Forecast,
    ) -> Result<()> {
        let mut sizes = BTreeMap::new();
        for Binding {
            deployment,
            mappings,
            ..
        } in plan.streams.iter().map(|stream| &stream.current)
        {
            let rows = pipeline.catalog.estimated_rows(deployment).await?;
            for mapping in mappings {
                let size = rows.get(&mapping.feed.entity).copied().unwrap_or_default();
                sizes.insert(&mapping.feed.id, (size, mapping.start_at_latest));
            }
        }
        let steps = forecast.steps.into_iter().map(|step| {
            let (rows, start_at_latest) = sizes.get(&step.feed).copied().unwrap_or_default();
            let from = || format!("from about {}", count(rows, "row"));
            let (action, detail) = match step.action {
                Action::Resume { after } => ("resume", format!("after block {after}")),
                Action::ResumeLoad => ("resume", "its load".into()),
                Action::Load if start_at_latest => {
                    ("load", "nothing before the present block".into())
                }
                Action::Load => ("load", from()),
                Action::Reload => ("reload", from()),
                Action::Remove => (
                    "remove",
                    "the rows of a feed that the file no longer has".into(),
                ),
                Action::Leave => ("leave", "as it is, no longer updated".into()),
            };
            let (target, subgraph) = (step.target, step.subgraph);
            Step {
                target,
                subgraph,
                action,
                detail,
            }
        });
        let mut steps = Vec::from_iter(steps);
        steps.sort_by(|a, b| (&a.target, &a.subgraph).cmp(&(&b.target, &b.subgraph)));
        self.steps.append(&mut steps);
        Ok(())
    }

    fn to_text(&self, offline: bool) -> String {
        let mut lines = Vec::new();
        for Subgraph {
            subgraph,
            deployment,
            network,
            shard,
            schema,
            pending_deployment,
        } in &self.subgraphs
        {
            let pending = pending_deployment
                .as_ref()
                .map_or_else(String::new, |id| format!("; {id} is pending"));
            lines.push(format!("{subgraph} is {deployment} on {network}, in {schema} of the shard {shard}{pending}."));
        }
        for Capacity {
            shard,
            has_slot,
            free_slots,
            free_senders,
            ..
        } in &self.shards
        {
            let (slots, senders) = (
                count(free_slots, "free replication slot"),
                count(free_senders, "free WAL sender"),
            );
            let own = if *has_slot {
                "has its slot already"
            } else {
                "needs one of each"
            };
            lines.push(format!(
                "The shard {shard} has {slots} and {senders}. The pipeline {own}."
            ));
        }
        let mut parts = vec![output::lines(&lines)];
        if !self.steps.is_empty() {
            let row = |step: &Step| {
                [
                    step.target.clone(),
                    step.subgraph.clone(),
                    format!("{} {}", step.action, step.detail),
                ]
            };
            parts.push(table(
                ["TARGET", "SUBGRAPH", "RUN WOULD"],
                self.steps.iter().map(row),
            ));
        }
        if !self.adoptions.is_empty() {
            let row = |rows: &Adoption| {
                let counts = [rows.matched, rows.inserted, rows.deleted, rows.kept];
                let [matched, inserted, deleted, kept] = counts.map(|count| count.to_string());
                let chain = rows.chain.clone().unwrap_or_else(|| "-".into());
                [rows.target.clone(), chain, matched, inserted, deleted, kept]
            };
            let heading = ["ADOPTING", "CHAIN", "MATCH", "INSERT", "DELETE", "KEEP"];
            parts.push(table(heading, self.adoptions.iter().map(row)));
        }
        parts.push(output::lines(&Vec::from_iter(
            self.advice.iter().map(|advice| format!("note: {advice}")),
        )));
        if let Some(name) = self.pipeline.as_ref().filter(|_| self.valid) {
            let scope = if offline {
                ", as far as the file alone can tell"
            } else {
                ""
            };
            parts.push(format!(
                "The pipeline {} is valid{scope}.\n",
                printable(name)
            ));
        }
        parts.retain(|part| !part.is_empty());
        parts.join("\n")
    }
}

/// Turns each such sink into a blackhole, so that the rest of the pipeline can still be checked.
fn set_aside_sinks_without_secrets(plan: &mut Plan, access: &Access) -> Vec<Error> {
    let mut missing = BTreeMap::new();
    for sink in &mut plan.sinks {
        if let Some((name, Err(error))) = sink
            .secret_name
            .clone()
            .map(|name| (name.clone(), access.secrets().get(&name)))
        {
            missing.entry(name).or_insert(error.in_sink(&sink.name));
            *sink = blackhole(&sink.name, &sink.from);
        }
    }
    missing.into_values().collect()
}
