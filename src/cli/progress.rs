//! Progress bars for loads. They draw only on a terminal, and logs are printed above them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::model::printable;
use crate::runtime::Pipeline;

const STEPS: f64 = 1000.0;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line))
            .map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub async fn show_while<T>(pipelines: &[Arc<Pipeline>], work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    let mut bars = BTreeMap::new();
    while !BARS.is_hidden() {
        tokio::select! {
            done = &mut work => return done,
            () = tokio::time::sleep(Duration::from_millis(100)) => bars = redraw(pipelines, bars),
        }
    }
    work.await
}

fn redraw(
    pipelines: &[Arc<Pipeline>],
    mut old: BTreeMap<String, ProgressBar>,
) -> BTreeMap<String, ProgressBar> {
    let mut bars = BTreeMap::new();
    for destination in pipelines
        .iter()
        .flat_map(|pipeline| pipeline.monitor.report().destinations)
    {
        for stream in destination.streams {
            let Some(progress) = stream.load_progress else {
                continue;
            };
            let title = printable(&format!("{} → {}", stream.key.subgraph, destination.name));
            let bar = old.remove(&title).unwrap_or_else(|| new_bar(&title));
            bar.set_position((progress * STEPS) as u64);
            bar.set_message(format!("{} rows", HumanCount(stream.loaded_rows)));
            bars.insert(title, bar);
        }
    }
    bars
}

fn new_bar(title: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {msg}, {eta} left");
    let bar = ProgressBar::new(STEPS as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    BARS.add(
        bar.with_prefix(title.to_owned())
            .with_finish(ProgressFinish::AndClear),
    )
}
