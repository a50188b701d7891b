// Like ticker.py.
import java.io.*;
import java.net.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.*;

public class Ticker {
    public static void main(String[] arguments) throws IOException {
        var ticks = new AtomicLong();
        var timers = Executors.newScheduledThreadPool(1);
        timers.scheduleWithFixedDelay(ticks::incrementAndGet, 0, 50, TimeUnit.MILLISECONDS);
        var link = new ServerSocket(7000).accept();
        var out = new PrintStream(link.getOutputStream(), true);
        if (arguments.length > 0) {
            timers.scheduleWithFixedDelay(() -> out.print("beat\n"), 20, 20, TimeUnit.SECONDS);
        }
        for (var lines = new BufferedReader(new InputStreamReader(link.getInputStream())); lines.readLine() != null; ) {
            out.print(System.nanoTime() / 1e9 + " " + ticks.get() + "\n");
        }
    }
}
