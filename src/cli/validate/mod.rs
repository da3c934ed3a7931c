//! `graphtap validate`: every problem at once, and what `run` would do. It changes nothing.

mod steps;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;

use self::steps::Step;
use super::output::{self, count, narrow_table};
use super::{Access, log, read_plan, refuse_namesakes};
use crate::model::{Error, Result, printable};
use crate::pipeline::Plan;
use crate::runtime::{Adoption, Options, Pipeline, Preflight};
use crate::sink::blackhole;
use crate::source::setup_sql;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Pipeline files
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Check the files alone, with no source and no secrets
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
    /// Print JSON, one line for each file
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

pub async fn validate(args: Args, access: &Access) -> Result<()> {
    let plans = Vec::from_iter(args.files.iter().map(|file| read_plan(file)));
    if args.print_sql {
        Error::all(plans.into_iter().filter_map(Result::err).collect())?;
        return print_sql(args.role, access).await;
    }
    let options = Options {
        state_dir: access.state_dir(),
        adopt: args.adopt,
        peers: Vec::from_iter(plans.iter().flatten().filter(|_| args.adopt).cloned()),
        unbounded_wal: args.unbounded_wal,
        ..Options::default()
    };
    let mut all = Vec::from_iter(refuse_namesakes(plans.iter().flatten()).err());
    let (several, mut capacities) = (plans.len() > 1, Vec::new());
    for (index, (file, plan)) in args.files.iter().zip(plans).enumerate() {
        let (mut validation, mut problems) = (Validation::default(), Vec::new());
        let examined = async {
            let plan = plan?;
            (validation.pipeline, validation.advice) =
                (Some(plan.name.clone()), plan.notes.clone());
            match args.offline {
                true => Ok(()),
                false => {
                    validation
                        .examine(plan, &options, access, &mut problems)
                        .await
                }
            }
        };
        let failure = examined.await.err();
        problems.extend(failure);
        validation.valid = problems.is_empty();
        let problem = |error: &Error| Problem {
            message: log::without_passwords(&error.message).into(),
            remedy: error.remedy.clone(),
        };
        validation.problems = problems.iter().map(problem).collect();
        let file = log::shown(file);
        let gap = if index > 0 { "\n" } else { "" };
        output::print(&match (args.json, several) {
            (true, _) => output::json(&validation)?,
            (false, true) => format!("{gap}== {file}\n{}", validation.to_text(args.offline)),
            (false, false) => validation.to_text(args.offline),
        })?;
        // An error in reading a file names it already.
        let needs_place = several && validation.pipeline.is_some();
        all.extend(problems.into_iter().map(|problem| match needs_place {
            true => problem.at(&file),
            false => problem,
        }));
        capacities.append(&mut validation.shards);
    }
    all.extend(too_few_slots(capacities));
    Error::all(all)
}

/// Each pipeline may find a free slot, and yet all together not.
fn too_few_slots(mut shards: Vec<Capacity>) -> Vec<Error> {
    shards.retain(|shard| !shard.has_slot && shard.free_slots > 0);
    shards.sort_by(|a, b| a.shard.cmp(&b.shard));
    let claims = shards.chunk_by(|a, b| a.shard == b.shard);
    let short = claims.filter(|claims| claims.len() as i64 > claims[0].free_slots);
    let refusal = |claims: &[Capacity]| {
        let (shard, needed) = (&claims[0].shard, claims.len());
        let free = count(claims[0].free_slots, "free replication slot");
        Error::definite(format!(
            "the shard {shard} has {free}, and these pipelines need {needed}"
        ))
        .remedy("raise max_replication_slots, or put their sinks in one pipeline")
    };
    short.map(refusal).collect()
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
        mut plan: Plan,
        options: &Options,
        access: &Access,
        problems: &mut Vec<Error>,
    ) -> Result<()> {
        problems.extend(set_aside_sinks_without_secrets(&mut plan, access));
        let pipeline = Pipeline::new(plan, access.shards()?, access.secrets(), options.clone())?;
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
            let mut destinations = pipeline.destinations.iter().filter(|_| shows_steps);
            if let Some(destination) = destinations.find(|own| own.name == forecast.name) {
                let steps = steps::foresee(&pipeline, destination, &forecast.plan, forecast.engine);
                self.steps.extend(steps.await?);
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

    fn to_text(&self, offline: bool) -> String {
        let mut parts = Vec::new();
        if !self.subgraphs.is_empty() {
            let rows = self.subgraphs.iter().flat_map(Subgraph::to_rows);
            parts.push(narrow_table(
                ["SUBGRAPH", "DEPLOYMENT", "NETWORK", "SHARD"],
                rows,
            ));
        }
        let mut lines = String::new();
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
                "has its slot"
            } else {
                "needs one of each"
            };
            let line = format!("Shard {shard}: {slots} and {senders}. The pipeline {own}.");
            lines += &output::wrap("", &line);
        }
        parts.push(lines);
        parts.extend(steps::summarise(&self.steps));
        if !self.adoptions.is_empty() {
            let row = |rows: &Adoption| {
                let counts = [rows.matched, rows.inserted, rows.deleted, rows.kept];
                let [matched, inserted, deleted, kept] = counts.map(|count| count.to_string());
                let chain = output::cell(rows.chain.as_ref());
                [rows.target.clone(), chain, matched, inserted, deleted, kept]
            };
            let heading = ["ADOPTING", "CHAIN", "MATCH", "INSERT", "DELETE", "KEEP"];
            parts.push(narrow_table(heading, self.adoptions.iter().map(row)));
        }
        let note = |advice| output::wrap("", &format!("note: {advice}"));
        parts.push(self.advice.iter().map(note).collect());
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

impl Subgraph {
    fn to_rows(&self) -> Vec<[String; 4]> {
        let current = [&self.subgraph, &self.deployment, &self.network, &self.shard];
        let mut rows = vec![current.map(String::clone)];
        rows.extend(self.pending_deployment.iter().map(|pending| {
            let name = format!("{} (pending)", self.subgraph);
            [name, pending.clone(), String::new(), String::new()]
        }));
        rows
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
