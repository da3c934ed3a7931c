import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.functions.ScalarFunction;

/** Runs files of SQL one after another, each on a Flink cluster of its own inside this process. */
public final class FlinkSql {
  private static final Pattern SET = Pattern.compile("(?m)^SET '(.+)' = '(.*)';$");
  private static final List<String> ADDRESSES =
      List.of(
          "jobmanager.bind-host",
          "jobmanager.rpc.address",
          "taskmanager.bind-host",
          "taskmanager.host",
          "rest.bind-address",
          "rest.address");

  private FlinkSql() {}

  public static void main(String[] files) {
    int status = 0;
    try {
      for (String file : files) {
        run(Files.readString(Path.of(file)));
        printClock("end");
      }
    } catch (Exception error) {
      error.printStackTrace();
      status = 1;
    }
    // Flink's threads would keep the process alive.
    System.exit(status);
  }

  private static void run(String text) throws Exception {
    Configuration settings = new Configuration();
    Matcher set = SET.matcher(text);
    while (set.find()) {
      settings.setString(set.group(1), set.group(2));
    }
    ADDRESSES.forEach(key -> settings.setString(key, "127.0.0.1"));
    TableEnvironment tables = TableEnvironment.create(settings);
    tables.createTemporarySystemFunction("mark", Mark.class);
    for (String statement : set.replaceAll("").strip().split("(?m);$")) {
      tables.executeSql(statement).await();
    }
  }

  /** Prints the event, then the time and this process's CPU time in nanoseconds. */
  private static void printClock(String event) {
    long cpu = ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    System.out.println(event + " " + System.nanoTime() + " " + cpu);
  }

  /** A filter that passes every row, and tells the benchmark when a flagged one comes by. */
  public static final class Mark extends ScalarFunction {
    private static final long serialVersionUID = 1;

    public Mark() {}

    public boolean eval(Boolean flag) {
      if (Boolean.TRUE.equals(flag)) {
        printClock("mark");
      }
      return true;
    }
  }
}
