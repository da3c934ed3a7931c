//! Functions of time. Every time is in UTC.

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use chrono::{DateTime, Datelike, Months, Timelike, Utc};

use super::call::Call;
use super::convert::fit_time;
use super::signature::Param::{Number, Text, Time};
use super::signature::{Function, INT8, TEXT, custom, volatile};
use super::time_format::{DAY, Pattern, SECOND, bounded, calendar, out_of_range, parse_plain};
use crate::model::{Error, Result};
use crate::transform::datum::{Args, Datum};
use crate::transform::expr::Expr;
use crate::transform::types::{Kind, SqlType};

const DATE: SqlType = Kind::Date.one();
const MILLIS: SqlType = Kind::Timestamp(3).one();
const DATE_AND_TIME: &str = "yyyy-MM-dd HH:mm:ss";

pub const TABLE: &[Function] = &[
    custom("TO_TIMESTAMP_LTZ", &[Number, Number], from_epoch).optional(1),
    custom("FROM_UNIXTIME", &[Number, Text], |call, args| {
        let pattern = pattern_or_default(call, &args)?;
        call.strict(args, TEXT, move |args| {
            Ok(pattern.write(args.int(0)?.saturating_mul(SECOND))?.into())
        })
    })
    .optional(1),
    custom("DATE_FORMAT", &[Time, Text], |call, args| {
        let pattern = pattern_or_default(call, &args)?;
        call.strict(args, TEXT, move |args| {
            Ok(pattern.write(args.time(0)?)?.into())
        })
    }),
    custom("TO_TIMESTAMP", &[Text, Text], |call, args| {
        read(call, args, MILLIS, |time| {
            time.map(|micros| fit_time(micros, MILLIS.kind)).into()
        })
    })
    .optional(1),
    custom("TO_DATE", &[Text, Text], |call, args| {
        read(call, args, DATE, |time| {
            time.map(|micros| fit_time(micros, DATE.kind)).into()
        })
    })
    .optional(1),
    custom("UNIX_TIMESTAMP", &[Text, Text], |call, args| {
        match args.len() {
            0 => call.volatile(args, INT8, |_| Ok(Utc::now().timestamp().into())),
            _ => read(call, args, INT8, |time| {
                time.map_or(i64::MIN, |micros| micros.div_euclid(SECOND))
                    .into()
            }),
        }
    })
    .optional(2),
    custom("EXTRACT", &[Text, Time], |call, mut args| {
        let unit = args.remove(0);
        extract(call, &call.constant_text(&unit)?, args)
    }),
    custom(
        "YEAR, QUARTER, MONTH, WEEK, DAYOFYEAR, DAYOFMONTH, DAYOFWEEK, HOUR, MINUTE, SECOND",
        &[Time],
        |call, args| extract(call, call.name, args),
    ),
    custom("FLOOR TO", &[Text, Time], |call, args| {
        let (unit, ty) = (Unit::named(call, &args[0])?, args[1].ty);
        call.strict(args, ty, move |args| {
            unit.floor(args.time(1)?).map(Datum::Time)
        })
    }),
    custom("CEIL TO", &[Text, Time], |call, args| {
        let (unit, ty) = (Unit::named(call, &args[0])?, args[1].ty);
        call.strict(args, ty, move |args| {
            let (time, floor) = (args.time(1)?, unit.floor(args.time(1)?)?);
            unit.add(floor, (floor < time).into()).map(Datum::Time)
        })
    }),
    custom("TIMESTAMPADD", &[Text, Number, Time], |call, args| {
        let unit = Unit::named(call, &args[0])?;
        let ty = args[2].ty.kind.max(unit.finest()).one();
        call.strict(args, ty, move |args| {
            unit.add(args.time(2)?, args.int(1)?).map(Datum::Time)
        })
    }),
    custom("TIMESTAMPDIFF", &[Text, Time, Time], |call, args| {
        let unit = Unit::named(call, &args[0])?;
        call.strict(args, INT8, move |args| {
            Ok(unit.between(args.time(1)?, args.time(2)?)?.into())
        })
    }),
    volatile(
        "NOW, CURRENT_TIMESTAMP, LOCALTIMESTAMP, CURRENT_ROW_TIMESTAMP, PROCTIME",
        &[],
        MILLIS,
        |_| Ok(fit_time(Utc::now().timestamp_micros(), MILLIS.kind)),
    ),
    volatile("CURRENT_DATE", &[], DATE, |_| {
        Ok(fit_time(Utc::now().timestamp_micros(), DATE.kind))
    }),
];

fn pattern(call: &Call<'_>, args: &[Expr]) -> Result<Option<Pattern>> {
    let compile = |arg: &Expr| {
        Pattern::new(&call.constant_text(arg)?).map_err(|error| call.sql.point(arg.at, error))
    };
    args.get(1).map(compile).transpose()
}

fn pattern_or_default(call: &Call<'_>, args: &[Expr]) -> Result<Pattern> {
    pattern(call, args)?.map_or_else(|| Pattern::new(DATE_AND_TIME), Ok)
}

/// `result` gets `None` for text that is no time.
fn read(
    call: &Call<'_>,
    args: Vec<Expr>,
    ty: SqlType,
    result: fn(Option<i64>) -> Datum<'static>,
) -> Result<Expr> {
    let pattern = pattern(call, &args)?;
    call.strict(args, ty, move |args| {
        let text = args.text(0)?;
        Ok(result(pattern.as_ref().map_or_else(
            || parse_plain(text),
            |pattern| pattern.read(text),
        )))
    })
}

/// NULL outside the years 0 to 9999, as in Flink: contracts use huge times to mean never.
fn from_epoch(call: &mut Call<'_>, args: Vec<Expr>) -> Result<Expr> {
    let digits = match args.get(1).map(|arg| (arg.value(), arg.at)) {
        None => 3,
        Some((Some(Datum::Number(digits)), _)) if matches!(digits.saturated(), 0 | 3 | 6) => {
            digits.saturated()
        }
        Some((_, at)) => {
            return Err(call.sql.error(
                at,
                "the precision must be 0 for seconds, 3 for milliseconds or 6 for microseconds",
            ));
        }
    };
    let kind = Kind::Timestamp(digits.max(3) as u8);
    call.strict(args, kind.one(), move |args: Args<'_>| {
        let (units, scale) = args.big(0)?.into_owned().into_bigint_and_scale();
        let micros =
            BigDecimal::new(units, scale + digits - 6).with_scale_round(0, RoundingMode::Floor);
        Ok(micros
            .to_i64()
            .and_then(bounded)
            .map(|micros| fit_time(micros, kind))
            .into())
    })
}

fn extract(call: &Call<'_>, field: &str, args: Vec<Expr>) -> Result<Expr> {
    let part: fn(DateTime<Utc>) -> i64 = match field {
        "YEAR" => |time| time.year().into(),
        "ISOYEAR" => |time| time.iso_week().year().into(),
        "QUARTER" => |time| time.quarter().into(),
        "MONTH" => |time| time.month().into(),
        "WEEK" => |time| time.iso_week().week().into(),
        "DAY" | "DAYOFMONTH" => |time| time.day().into(),
        "DOY" | "DAYOFYEAR" => |time| time.ordinal().into(),
        "DOW" | "DAYOFWEEK" => |time| time.weekday().number_from_sunday().into(),
        "ISODOW" => |time| time.weekday().number_from_monday().into(),
        "HOUR" => |time| time.hour().into(),
        "MINUTE" => |time| time.minute().into(),
        "SECOND" => |time| time.second().into(),
        "EPOCH" => |time| time.timestamp(),
        _ => {
            return Err(call.sql.error(call.at, format!("EXTRACT of {field} is not supported")).remedy(
                "use YEAR, ISOYEAR, QUARTER, MONTH, WEEK, DAY, DOY, DOW, ISODOW, HOUR, MINUTE, SECOND or EPOCH",
            ));
        }
    };
    call.strict(args, INT8, move |args| {
        Ok(part(calendar(args.time(0)?)?).into())
    })
}

#[derive(Clone, Copy)]
enum Unit {
    Micros(i64),
    Months(i64),
}

fn month_number(time: DateTime<Utc>) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

impl Unit {
    fn named(call: &Call<'_>, arg: &Expr) -> Result<Self> {
        let name = call.constant_text(arg)?;
        Ok(match name.trim_end_matches('S') {
            "MICROSECOND" => Self::Micros(1),
            "MILLISECOND" => Self::Micros(1000),
            "SECOND" => Self::Micros(SECOND),
            "MINUTE" => Self::Micros(60 * SECOND),
            "HOUR" => Self::Micros(3600 * SECOND),
            "DAY" => Self::Micros(DAY),
            "WEEK" => Self::Micros(7 * DAY),
            "MONTH" => Self::Months(1),
            "QUARTER" => Self::Months(3),
            "YEAR" => Self::Months(12),
            _ => {
                let error = Error::invalid(format!("{} does not know this unit of time", call.name))
                    .remedy("use YEAR, QUARTER, MONTH, WEEK, DAY, HOUR, MINUTE, SECOND, MILLISECOND or MICROSECOND");
                return Err(call.sql.point(arg.at, error));
            }
        })
    }

    /// The coarsest type that can show a step of this unit.
    fn finest(self) -> Kind {
        match self {
            Self::Micros(1) => Kind::Timestamp(6),
            Self::Micros(..SECOND) => Kind::Timestamp(3),
            Self::Micros(..DAY) => Kind::Timestamp(0),
            _ => Kind::Date,
        }
    }

    fn add(self, time: i64, count: i64) -> Result<i64> {
        let sum = match self {
            Self::Micros(size) => Some(time.saturating_add(count.saturating_mul(size))),
            Self::Months(size) => {
                let months = Months::new(
                    count
                        .saturating_mul(size)
                        .unsigned_abs()
                        .try_into()
                        .unwrap_or(u32::MAX),
                );
                let shift = if count < 0 {
                    DateTime::checked_sub_months
                } else {
                    DateTime::checked_add_months
                };
                shift(calendar(time)?, months).map(|time| time.timestamp_micros())
            }
        };
        sum.and_then(bounded).ok_or_else(out_of_range)
    }

    fn floor(self, time: i64) -> Result<i64> {
        /// Weeks begin on Sunday, as in Flink, and 1970-01-04 was one.
        const SUNDAY: i64 = 3 * DAY;
        let date = calendar(time)?;
        match self {
            Self::Micros(size) => Ok(time - (time - SUNDAY).rem_euclid(size)),
            Self::Months(size) => {
                let first = time - time.rem_euclid(DAY) - i64::from(date.day0()) * DAY;
                Self::Months(1).add(first, -(i64::from(date.month0()) % size))
            }
        }
    }

    /// How many whole units fit between the two.
    fn between(self, from: i64, to: i64) -> Result<i64> {
        let months = month_number(calendar(to)?) - month_number(calendar(from)?);
        match self {
            Self::Micros(size) => Ok((to - from) / size),
            Self::Months(_) if to < from => Ok(-self.between(to, from)?),
            Self::Months(size) => {
                Ok((months - i64::from(Self::Months(1).add(from, months)? > to)) / size)
            }
        }
    }
}
