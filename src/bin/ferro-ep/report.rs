//! Prints records as a table or as JSON lines, on the leading rank, and shows progress.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Map, Value};

use crate::failure::{Failure, Result, to_stderr};
use crate::team::Team;

/// Named values, in the order in which JSON shows them.
pub type Record = Vec<(&'static str, Value)>;

/// A field that the table shows.
#[derive(Clone, Copy)]
pub enum Column {
    /// A name, and the width of its longest value.
    Text(&'static str, usize),
    /// A name, a width, and the decimal places.
    Number(&'static str, usize, usize),
    /// A number that is shown only if there are several NVLink domains.
    NetworkNumber(&'static str, usize, usize),
}

const CONFIGURATION: [Column; 6] = [
    Column::Text("op", 10),
    Column::Text("layout", 7),
    Column::Text("dtype", 11),
    Column::Text("memory", 8),
    Column::Number("tokens", 6, 0),
    Column::Number("sms", 3, 0),
];

impl Column {
    fn name(self) -> &'static str {
        let (Self::Text(name, _) | Self::Number(name, ..) | Self::NetworkNumber(name, ..)) = self;
        name
    }

    fn cell(self, value: &Value) -> String {
        let text = value.as_str().unwrap_or("-");
        match self {
            Self::Text(_, width) => format!("{text:<width$}"),
            Self::Number(_, width, places) | Self::NetworkNumber(_, width, places) => {
                match value.as_f64() {
                    Some(number) => format!("{number:>width$.places$}"),
                    None => format!("{text:>width$}"),
                }
            }
        }
    }
}

pub struct Report {
    prints: bool,
    json: bool,
    columns: Vec<Column>,
    records: usize,
    /// Drawn on stderr, if that is a terminal, and never while calls are timed.
    progress: ProgressBar,
}

impl Report {
    /// `results` are the columns that follow those of the configuration.
    pub fn new(team: &Team, json: bool, results: &[Column], records: usize) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {msg}")
            .map_or_else(|_| ProgressStyle::default_bar(), |style| style.progress_chars("=> "));
        let progress =
            if team.leads() { ProgressBar::new(records as u64) } else { ProgressBar::hidden() };
        Self {
            prints: team.leads(),
            json,
            columns: [&CONFIGURATION, results].concat(),
            records,
            progress: progress.with_style(style).with_finish(ProgressFinish::AndClear),
        }
    }

    /// Without a terminal, as under mpirun, a table's own lines show the progress.
    pub fn working_on(&self, activity: &str) {
        self.progress.set_message(activity.to_owned());
        if self.prints && self.json && self.progress.is_hidden() {
            to_stderr(format_args!(
                "[{}/{}] {activity}",
                self.progress.position() + 1,
                self.records
            ));
        }
    }

    pub fn begin(&mut self, title: &str, has_network: bool) -> Result<()> {
        self.columns.retain(|column| has_network || !matches!(column, Column::NetworkNumber(..)));
        let heading = self.line(|name| name.into());
        if self.json {
            Ok(())
        } else {
            self.print(format_args!("{title}\n\n{}  {heading}", self.counter("done")))
        }
    }

    pub fn add(&self, record: &Record) -> Result<()> {
        self.progress.inc(1);
        let fields: Map<_, _> =
            record.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
        if self.json {
            return self.print(Value::Object(fields));
        }
        let counter = self.counter(&format!("{}/{}", self.progress.position(), self.records));
        let line = self.line(|name| fields.get(name).cloned().unwrap_or_default());
        self.print(format_args!("{counter}  {line}"))
    }

    pub fn end(&self, summary: &str) -> Result<()> {
        if self.json { Ok(()) } else { self.print(format_args!("\n{summary}")) }
    }

    /// A last line. Beside JSON it is a note, so that each line of stdout stays a record.
    pub fn conclude(&self, line: &str) -> Result<()> {
        if !self.json {
            return self.print(line);
        }
        if self.prints {
            self.progress.suspend(|| to_stderr(format_args!("note: {line}")));
        }
        Ok(())
    }

    pub fn warn(&self, warning: &str) {
        if self.prints {
            self.progress.suspend(|| to_stderr(format_args!("warning: {warning}")));
        }
    }

    fn counter(&self, text: &str) -> String {
        let width = 2 * self.records.to_string().len() + 1;
        format!("{text:>0$}", width.max("done".len()))
    }

    fn line(&self, value: impl Fn(&str) -> Value) -> String {
        let cells = self.columns.iter().map(|column| column.cell(&value(column.name())));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    }

    fn print(&self, line: impl Display) -> Result<()> {
        if self.prints { self.progress.suspend(|| to_stdout(line)) } else { Ok(()) }
    }
}

/// A measurement to three decimal places.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

/// Unlike `println!`, survives a closed pipe.
pub fn to_stdout(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}")
        .map_err(|error| Failure::new(format_args!("cannot write the results: {error}")))
}
