import com.zaxxer.hikari.HikariDataSource;
import java.sql.*;

/** HikariCP, over the JDBC driver that the argument names. */
public class Client {
    static final long RUN = Long.parseLong(System.getenv("RUN"));

    public static void main(String[] arguments) {
        HikariDataSource pool = new HikariDataSource();
        pool.setJdbcUrl("jdbc:%s://%s:%s/app".formatted(arguments[0], System.getenv("HOST"), System.getenv("PORT")));
        pool.setUsername(System.getenv("USER"));
        pool.setPassword(System.getenv("PASSWORD"));
        for (int thread = 0; thread < 2; thread++) {
            int own = thread;
            new Thread(() -> work(pool, own)).start();
        }
    }

    static void work(HikariDataSource pool, int thread) {
        for (;;) {
            long began = System.currentTimeMillis();
            try (Connection connection = pool.getConnection()) {
                long number = System.getenv("ROLE").equals("read") ? read(connection) : write(connection, began * 10 + thread);
                System.out.printf("ok %d %d %d%n", began, System.currentTimeMillis(), number);
            } catch (SQLException error) {
                System.out.printf("error %s %s %s%n", error.getClass().getSimpleName(), error.getSQLState(), error.getMessage());
            }
            java.util.concurrent.locks.LockSupport.parkNanos(Long.parseLong(System.getenv("PAUSE_MS")) * 1_000_000);
        }
    }

    static long write(Connection connection, long number) throws SQLException {
        connection.setAutoCommit(number % 2 == 0);
        try (PreparedStatement insert = connection.prepareStatement(System.getenv("INSERT"))) {
            insert.setLong(1, RUN);
            insert.setLong(2, number);
            insert.executeUpdate();
        }
        if (!connection.getAutoCommit()) {
            connection.commit();
        }
        return number;
    }

    static long read(Connection connection) throws SQLException {
        try (PreparedStatement select = connection.prepareStatement(System.getenv("SELECT"))) {
            select.setLong(1, RUN);
            ResultSet rows = select.executeQuery();
            return rows.next() ? rows.getLong(1) : 0;
        }
    }
}
