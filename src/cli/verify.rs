//! `graphtap verify`: compares the sinks with the source, and says where they differ.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::Access;
use super::output::{self, count, lines, print};
use crate::model::{Error, Result};
use crate::verify::{Finding, Targets, Verdict, Verifier};

#[derive(Args)]
pub struct Verify {
    /// A pipeline file
    file: PathBuf,
    /// A table as SCHEMA.TABLE, a topic or a sink's name [default: all]
    #[arg(value_name = "TARGET")]
    targets: Vec<String>,
    /// Mend the rows that differ
    #[arg(long)]
    repair: bool,
    /// How long to keep trying a table whose comparison a reorg or a load interrupts
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = humantime::parse_duration)]
    patience: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true, env = "GRAPHTAP_CHUNK_ROWS", value_parser = clap::value_parser!(i64).range(1..=1_000_000))]
    chunk_rows: Option<i64>,
}

impl Verify {
    pub(super) async fn execute(self, access: &Access) -> Result<()> {
        let mut pipeline = access.pipeline_for_repairs(&self.file, self.chunk_rows)?;
        if self.repair {
            pipeline = access.as_last_run(pipeline).await?;
        }
        let verifier = Verifier {
            pipeline,
            patience: self.patience,
            targets: Targets(self.targets.clone()),
        };
        let findings = if self.repair {
            verifier.repair().await?
        } else {
            verifier.verify().await?
        };
        let outcome = self.outcome(&findings);
        if self.json {
            let pipeline = &verifier.pipeline.plan.name;
            print(&output::json(
                &json!({"pipeline": pipeline, "ok": outcome.is_ok(), "feeds": findings}),
            )?)?;
        } else {
            let described = findings.iter().flat_map(|one| describe(one, &findings));
            print(&lines(&Vec::from_iter(described)))?;
        }
        outcome
    }

    fn outcome(&self, findings: &[Finding]) -> Result<()> {
        let (mut wrong, mut unsure, mut equal, mut foreign) = (0, 0, 0, false);
        for finding in findings {
            match &finding.verdict {
                Verdict::Equal { .. } => equal += 1,
                Verdict::Different { differences, .. } => {
                    wrong += 1;
                    foreign |= differences.foreign.count > 0;
                }
                Verdict::Absent { .. } => wrong += 1,
                Verdict::Inconclusive { .. } => unsure += 1,
                Verdict::Skipped => {}
            }
        }
        let all = count(findings.len(), "feed");
        if wrong > 0 {
            let remedy = match (foreign, self.repair) {
                (true, _) => {
                    "delete the foreign rows yourself, since graphtap removes only its own; --repair mends the rest"
                }
                (false, false) => "run `graphtap verify --repair`",
                (false, true) => {
                    "look for a trigger or another program that changes the rows, or a `primary_key` that is not unique"
                }
            };
            return Err(Error::definite(format!("differences in {wrong} of {all}")).remedy(remedy));
        }
        if unsure > 0 {
            return Err(
                Error::definite(format!("inconclusive for {unsure} of {all}"))
                    .remedy("try again once `graphtap run` has caught up, or raise --patience"),
            );
        }
        if equal == 0 {
            return Err(Error::invalid(match self.targets.is_empty() {
                true => "this pipeline has no sink that can be read back",
                false => "none of these targets can be read back",
            })
            .remedy("verify works with databases, search indexes and Kafka"));
        }
        Ok(())
    }
}

fn describe(finding: &Finding, all: &[Finding]) -> Vec<String> {
    let Finding {
        sink,
        target,
        subgraph,
        entity,
        verdict,
        ..
    } = finding;
    let mut details = Vec::new();
    if let Verdict::Equal {
        unchecked: rows @ 1..,
        ..
    }
    | Verdict::Different {
        unchecked: rows @ 1..,
        ..
    } = verdict
    {
        details.push(format!("  {} could not be compared", count(rows, "row")));
    }
    let summary = match verdict {
        Verdict::Equal { block, .. } if finding.repaired => {
            format!("repaired, and equal at block {block}")
        }
        Verdict::Equal { block, .. } => format!("equal at block {block}"),
        Verdict::Different {
            block, differences, ..
        } => {
            details.extend(differences.kinds().map(|(kind, keys)| {
                let more = if keys.count > keys.keys.len() as u64 {
                    ", ..."
                } else {
                    ""
                };
                format!("  {} {kind}: {}{more}", keys.count, keys.keys.join(", "))
            }));
            format!("differs at block {block}")
        }
        Verdict::Absent { reason } => format!("absent: {reason}"),
        Verdict::Inconclusive { reason } => {
            let mut lines = reason.lines();
            let first = lines.next().unwrap_or_default();
            details.extend(lines.map(String::from));
            format!("inconclusive: {first}")
        }
        Verdict::Skipped => "skipped: its type of sink cannot be read back".into(),
    };
    let has_namesake = |other: &Finding| other.target == *target && other.sink != *sink;
    let place = match all.iter().any(has_namesake) {
        true => format!("{target} in {sink}"),
        false => target.clone(),
    };
    [
        vec![format!("{place} ({entity} of {subgraph}): {summary}")],
        details,
    ]
    .concat()
}
