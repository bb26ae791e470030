-- sysbench. Whether it prepares these on the server is up to --db-ps-mode. It ends at its first error.
ffi.cdef [[int gettimeofday(long *time, void *zone); int usleep(unsigned microseconds);]]

local function now()
   local time = ffi.new("long[2]")
   ffi.C.gettimeofday(time, nil)
   return tonumber(time[0]) * 1000 + math.floor(tonumber(time[1]) / 1000)
end

function thread_init()
   connection = sysbench.sql.driver():connect()
   if os.getenv("ROLE") == "write" then
      insert = connection:prepare((os.getenv("INSERT"):gsub("%?", os.getenv("RUN"), 1)))
      parameter = insert:bind_create(sysbench.sql.type.BIGINT)
      insert:bind_param(parameter)
   end
end

function event()
   local began = now()
   local number, in_transaction = began * 10 + sysbench.tid, sysbench.tid == 1
   if insert then
      if in_transaction then connection:query("BEGIN") end
      parameter:set(number)
      insert:execute()
      if in_transaction then connection:query("COMMIT") end
   else
      -- sysbench cannot fetch the rows of a prepared statement.
      number = tonumber(connection:query_row((os.getenv("SELECT"):gsub("%?", os.getenv("RUN")))) or 0)
   end
   io.write(string.format("ok %.0f %.0f %.0f\n", began, now(), number))
   io.flush()
   ffi.C.usleep(os.getenv("PAUSE_MS") * 1000)
end
