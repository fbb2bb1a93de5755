! Relaxes the temperature of a plate on two grids, with marks.
!
!   gfortran -O2 -o plate "$(hpctune --include-dir)/hpctune.f90" plate.f90
!   hpctune run -- ./plate [ROUNDS]
!
! One procedure serves both grids. The coarse one fits in the cache and the fine one does not,
! so a user parameter lets hpctune give each its own frequencies.
program plate
  use hpctune
  implicit none
  real(8), allocatable :: coarse(:, :), fine(:, :)
  character(20) :: argument
  integer :: round, rounds

  rounds = 200
  if (command_argument_count() > 0) then
    call get_command_argument(1, argument)
    read (argument, *) rounds
  end if
  allocate (coarse(100, 100), fine(3000, 3000), source=1d0)
  coarse(:, 1) = 100
  fine(:, 1) = 100

  call hpctune_begin("solve")
  do round = 1, rounds
    call hpctune_parameter("grid", "coarse")
    call relax(coarse, 30000)
    call hpctune_parameter("grid", "fine")
    call relax(fine, 20)
  end do
  call hpctune_end()
  print "(a, 2f12.6)", "mean temperatures", sum(coarse) / size(coarse), sum(fine) / size(fine)

contains

  subroutine relax(grid, sweeps)
    real(8), contiguous, intent(inout) :: grid(:, :)
    integer, intent(in) :: sweeps
    integer :: sweep, column, last
    last = size(grid, 1)
    do sweep = 1, sweeps
      do column = 2, size(grid, 2) - 1
        grid(2:last - 1, column) = 0.25d0 * (grid(:last - 2, column - 1) + grid(3:, column - 1) &
                                             + grid(:last - 2, column + 1) + grid(3:, column + 1))
      end do
      call hpctune_progress(size(grid))
    end do
  end subroutine

end program
